"""The accuracy rule, for cases by the thousand.

The rule compares two rounding errors. Where a result has few elements or its terms cancel, plain PyTorch's is a single
random draw, and among thousands of cases it is often near 0 by luck. So a result that misses is held to twice plain
PyTorch's largest error on the same call with its inputs' last bits changed. On a large result those are all alike.
"""

import math

import torch

from harness.calls import relative_error

_NEIGHBOURS = 16
_RUNS_SHOWN = 6
_LARGE = 10_000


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
        steps = torch.randint(-2, 3, tensor.shape, generator=generator).to(tensor.device)
        return (tensor.double() * (1 + steps.double() * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

    return call.map(nudge)


def _runs(is_wrong):
    """Such as "3, 64-127 of 130"."""
    steps = torch.nn.functional.pad(is_wrong.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in steps]
    more = f" and {len(runs) - _RUNS_SHOWN} more runs to {runs[-1]}" if len(runs) > _RUNS_SHOWN else ""
    return f"{', '.join(runs[:_RUNS_SHOWN])}{more} of {len(is_wrong)}"


def locate(is_wrong, value, expected):
    """Where `is_wrong` is true along each dimension, and the first such element."""
    if not is_wrong.any():
        return "no element stands out"
    is_wrong, value, expected = torch.atleast_1d(is_wrong, value, expected)
    runs = (_runs(is_wrong.movedim(axis, 0).reshape(size, -1).any(1)) for axis, size in enumerate(is_wrong.shape))
    first = tuple(is_wrong.nonzero()[0].tolist())
    return (
        f"{int(is_wrong.sum())} wrong and {int(value.isnan().sum())} NaN at [{'] x ['.join(runs)}]; "
        f"{list(first)} is {value[first]:.5g}, not {expected[first]:.5g}"
    )


def _outliers(result, plain, truth):
    """The elements that are off by over four times plain PyTorch's worst, or its dtype's precision of the largest."""
    if not truth.numel():
        return result != truth
    worst = (plain - truth).abs().nan_to_num(0, 0).max()
    precision = max(1e-5, torch.finfo(result.dtype).eps) * truth.abs().nan_to_num(0, 0).max()
    return (result != truth) & ~((result - truth).abs() <= torch.maximum(4 * worst, precision))


def _describe(name, result, plain, truth):
    place = locate(_outliers(result, plain, truth), result, truth)
    return (
        f"{name} has a relative error of {relative_error(result, truth):.1e}, "
        f"and plain PyTorch's is {relative_error(plain, truth):.1e}: {place}"
    )


def assert_accurate_among_neighbours(call, results, unless=None, *, each_element=False):
    """Judges every result but the one named `unless`, if that holds integers. Returns the truth.

    With `each_element`, a large result may have no outliers either.
    """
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
    large = [name for name, result in results.items() if each_element and result.numel() >= _LARGE]
    wrong = [name for name in large if _outliers(results[name], plain[name], truth[name]).any()]
    if wrong := dict.fromkeys([*missed, *wrong]):
        raise AssertionError("\n".join(_describe(name, results[name], plain[name], truth[name]) for name in wrong))
    return truth
