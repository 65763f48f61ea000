"""Errors against the float64 truth, and the rule that calls a result wrong."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from arcweld.bench._results import Accuracy

_LEAST_LIMIT = 1e-5
_CHUNK_ELEMENTS = 1 << 25


def errors(result: Tensor | None, truth: Tensor) -> tuple[float, float]:
    """The relative RMS error and the largest absolute one. A missing result, or a stray NaN, is infinitely wrong."""
    if not isinstance(result, Tensor) or result.shape != truth.shape:
        return math.inf, math.inf
    if truth.numel() == 0:
        return 0.0, 0.0
    error_norm = truth_norm = largest = 0.0
    # In chunks, since a float64 copy of a large gradient may not fit.
    chunks = (tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (result, truth))
    for got, expected in zip(*chunks, strict=True):
        got = got.to(expected.device)
        same = (got.double() == expected) | (got.isnan() & expected.isnan())
        difference = (got.double() - expected.double()).masked_fill_(same, 0).abs_()
        if not difference.isfinite().all():
            return math.inf, math.inf
        error_norm = math.hypot(error_norm, difference.norm().item())
        truth_norm = math.hypot(truth_norm, expected.double().nan_to_num(0, 0, 0).norm().item())
        largest = max(largest, difference.max().item())
    if error_norm == 0:
        return 0.0, 0.0
    return error_norm / truth_norm if truth_norm else math.inf, largest


class Judge:
    """Allows twice the relative RMS error of plain PyTorch, or 1e-5 if that is more. Integers must be exact."""

    def __init__(self, truth: Mapping[str, Tensor], plain: Mapping[str, Tensor] | None, dtype: torch.dtype) -> None:
        self._truth = truth
        self._limits = {}
        for name, expected in truth.items():
            plain_error = errors(plain.get(name), expected)[0] if plain is not None else math.inf
            # Where plain PyTorch runs out of memory or overflows, the dtype's precision takes its place.
            limit = 2 * plain_error if math.isfinite(plain_error) else torch.finfo(dtype).eps
            self._limits[name] = max(limit, _LEAST_LIMIT) if expected.is_floating_point() else 0.0

    def check(self, results: Mapping[str, Tensor], max_abs_limits: Mapping[str, float]) -> dict[str, Accuracy]:
        accuracy = {}
        for name, expected in self._truth.items():
            relative_rms, max_abs = errors(results.get(name), expected)
            accuracy[name] = Accuracy(
                relative_rms=relative_rms,
                relative_rms_limit=self._limits[name],
                max_abs=max_abs,
                max_abs_limit=max_abs_limits.get(name),
            )
        return accuracy


def fault(accuracy: Mapping[str, Accuracy]) -> str | None:
    """What makes these results wrong, if anything does."""
    for name, error in accuracy.items():
        if math.isinf(error.max_abs):
            return f"{name} is missing, has another shape or isn't finite"
        if error.relative_rms > error.relative_rms_limit:
            return f"{name} has a relative RMS error of {error.relative_rms:.1e}, over {error.relative_rms_limit:.1e}"
        if error.max_abs_limit is not None and error.max_abs > error.max_abs_limit:
            return f"{name} is off by up to {error.max_abs:.1e}, over {error.max_abs_limit:.1e}"
    return None
