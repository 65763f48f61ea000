"""The norm ahead of a block's products, on a residual stream that goes on past it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import needs_gradient
from arcweld._dense.layers import Layers, Norm
from arcweld._layer.norm import differentiate_sum, rms_forward
from arcweld._library import is_transformed
from arcweld._library.derivative import plain_apply

Normalizer = Callable[[Tensor, Norm], tuple[Tensor, ...]]
"""Gives the normed input, and then any other forms of it, which have no gradient."""


def normalize_only(dtype: torch.dtype, layers: Layers, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    weight, eps, zero_centered = norm
    args = {"x": x, "weight": weight, "eps": eps, "zero_centered": zero_centered, "out_dtype": dtype}
    return (rms_forward.by_name(args)["out"],)


def normalize(x: Tensor, norm: Norm, run: Normalizer, *, passes_on: bool) -> tuple[Tensor, ...]:
    """`x`, and the results of `run`. If it `passes_on`, the norm's backward adds what arrives for the former."""
    if passes_on and needs_gradient(x) and not is_transformed():
        forked: tuple[Tensor, ...] = _fork(x, *norm, run)
        return forked
    return x, *run(x, norm)


class _Fork(torch.autograd.Function):
    """No op of the dispatcher may return its own input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool, run: Normalizer
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.settings = {"eps": eps, "zero_centered": zero_centered, "x_dtype": x.dtype, "wants_grad_residual": False}
        normed, *others = run(x, Norm(weight, eps, zero_centered))
        ctx.mark_non_differentiable(*others)
        return x, normed, *others

    @staticmethod
    def backward(ctx: Any, grad_summed: Tensor | None, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants = {"wants_grad_x": True, "wants_grad_weight": ctx.needs_input_grad[1]}
        arrived = {"grad_out": grad_out, "grad_summed": grad_summed}
        gradients = differentiate_sum({"x": x, "weight": weight, **ctx.settings, **wants, **arrived})
        return gradients["grad_x"], gradients["grad_weight"], None, None, None


_fork = plain_apply(_Fork)
