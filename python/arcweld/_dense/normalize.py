"""The norm ahead of a block's products, on a residual stream that goes on past it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from arcweld._arguments import needs_gradient
from arcweld._dense.layers import Norm
from arcweld._layer.norm import differentiate_sum, rms_norm
from arcweld._library import is_transformed


def normalize(x: Tensor, norm: Norm | None, dtype: torch.dtype, *, passes_on: bool) -> tuple[Tensor, Tensor]:
    """The products' input, and `x`. If it `passes_on`, the norm's backward adds what arrives for the latter."""
    if norm is None:
        return x.to(dtype), x
    if passes_on and needs_gradient(x) and not is_transformed():
        forked: tuple[Tensor, Tensor] = _Fork.apply(x, *norm, dtype)
        return forked
    return rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered, out_dtype=dtype), x


class _Fork(torch.autograd.Function):
    """No op of the dispatcher may return its own input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.settings = {"eps": eps, "zero_centered": zero_centered, "x_dtype": x.dtype, "wants_grad_residual": False}
        return rms_norm(x, weight, eps, zero_centered=zero_centered, out_dtype=dtype), x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_summed: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants = {"wants_grad_x": True, "wants_grad_weight": ctx.needs_input_grad[1]}
        arrived = {"grad_out": grad_out, "grad_summed": grad_summed}
        gradients = differentiate_sum({"x": x, "weight": weight, **ctx.settings, **wants, **arrived})
        return gradients["grad_x"], gradients["grad_weight"], None, None, None
