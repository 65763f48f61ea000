"""The accuracy rule, for random cases.

The rule compares two rounding errors. Where a result has few elements or its terms cancel, plain PyTorch's is a single
random draw, and among thousands of cases it is often near 0 by luck. So a result that misses is held to twice plain
PyTorch's largest error on the same call with its inputs' last bits changed. On a large result those are all alike.
"""

import math

import torch

from harness.calls import relative_error

_NEIGHBOURS = 16


def _error(value, truth):
    return float((value.double() - truth).masked_fill(value == truth, 0).norm())


def _limit(plain, truth):
    """Where plain PyTorch overflows, the dtype's precision takes its place."""
    error = relative_error(plain, truth)
    return max(1e-5, 2 * error if math.isfinite(error) else torch.finfo(plain.dtype).eps)


def _neighbour(call, generator):
    def nudge(tensor):
        if not tensor.is_floating_point():
            return tensor
        steps = torch.randint(-2, 3, tensor.shape, generator=generator)
        return (tensor.double() * (1 + steps.double() * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

    return call.map(nudge)


def assert_accurate_among_neighbours(call, results, unless=None):
    """Judges every result but the one named `unless`, if that holds integers. Returns the truth."""
    truth, plain = call.truth(), call.run(call.reference)
    assert results.keys() == truth.keys()
    missed = {}
    for name, result in results.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        if not result.is_floating_point():
            assert name == unless or torch.equal(result, truth[name]), name
        elif not relative_error(result, truth[name]) <= _limit(plain[name], truth[name]):
            missed[name] = _error(result, truth[name])

    generator = torch.Generator().manual_seed(0)
    for _ in range(_NEIGHBOURS):
        if missed:
            near = _neighbour(call, generator)
            near_truth, near_plain = near.truth(), near.run(near.reference)
            limits = {name: 2 * _error(near_plain[name], near_truth[name]) for name in missed}
            missed = {name: error for name, error in missed.items() if not error <= limits[name] < math.inf}
    assert not missed, "; ".join(
        f"{name} has a relative error of {relative_error(results[name], truth[name]):.1e}, "
        f"and plain PyTorch's is {relative_error(plain[name], truth[name]):.1e}"
        for name in missed
    )
    return truth
