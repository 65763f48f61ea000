"""The way from a block's input to its first products, through the norm if there is one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from arcweld._dense.direct.admission import Tensors, keeps_input
from arcweld._dense.direct.products import Differentiation
from arcweld._dense.layers import Norm
from arcweld._dense.tiers import cast
from arcweld._library import NativeFunction, is_recorded

_rms_norm = NativeFunction("rms_norm", ("x", *Norm._fields, "out"))
_rms_norm_backward = NativeFunction(
    "add_rms_norm_backward", ("x", *Norm._fields, "grad_out", "grad_summed", "grad_x", "grad_weight", "grad_residual")
)

NormSettings = tuple[float, bool] | None
"""Those after its weight."""


class Entry(NamedTuple):
    """A norm that needs no gradient is outside the node. Then `x` is `normed`, and there is no `norm`."""

    x: Tensor
    weight: Tensor | None
    norm: NormSettings
    normed: Tensor

    def kept(self, parameters: Tensors) -> Tensors:
        """The norm's input and weight, and the products' input."""
        return None if self.norm is None else self.x, self.weight, self.normed if keeps_input(parameters) else None


def enter(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Entry:
    if norm is None:
        normed = cast(x, dtype)
    else:
        _rms_norm(x, *norm, normed := torch.empty_like(x, dtype=dtype))
        if is_recorded(x, norm.weight):
            return Entry(x, norm.weight, norm[1:], normed)
    return Entry(normed, None, None, normed)


def as_norm(weight: Tensor | None, settings: NormSettings) -> Norm | None:
    return None if settings is None else Norm(weight, *settings)


def differentiate_entry(
    layers: Differentiation, kept: Sequence[Any], norm: NormSettings, needs: Sequence[bool], passed_on: Tensor | None
) -> Tensors:
    """The gradients of `x`, the norm's weight and the layers' parameters. That of `x` includes `passed_on`."""
    x, weight, normed = kept
    if norm is None:
        return layers.input_gradient(normed.shape) if needs[0] else None, None, *layers.parameter_gradients(normed)
    grad_normed, gradients = layers.input_gradient(x.shape), layers.parameter_gradients(normed)
    grad_x, grad_weight = torch.empty_like(x) if needs[0] else None, torch.empty_like(weight) if needs[1] else None
    _rms_norm_backward(x, weight, *norm, grad_normed, passed_on, grad_x, grad_weight, None)
    return grad_x, grad_weight, *gradients
