"""RMSNorm, with or without a residual, and LayerNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import BOOL, NUMBER, OPTIONAL_TENSOR, TENSOR, require
from arcweld._library import define_op, prepare_call, restore_arguments, save_arguments


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension, in fp32 and rounded once.

    Args:
        x: `[..., width]`, in bfloat16, float16 or float32.
        weight: `[width]`, in any of those dtypes. None scales nothing.
        eps: At least 0.
        zero_centered: Scales by `1 + weight`.
        out_dtype: The result's dtype. By default that of `x`, under autocast too.
    """
    out: Tensor = _rms_norm(*_problem("rms_norm", x, weight, eps, zero_centered, out_dtype), out_dtype)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds `x` to the residual stream and normalises the sum, in one pass. The other arguments are `rms_norm`'s.

    Args:
        x: `[..., width]`.
        residual: The same shape, in any float dtype.

    Returns:
        `(normed, summed)`, both differentiable. `summed` is `x + residual` in the residual's dtype, and `normed` is
        `rms_norm` of that, by default in the dtype of `x`.
    """
    problem = _problem("add_rms_norm", x, weight, eps, zero_centered, out_dtype)
    require("add_rms_norm", TENSOR, residual=residual)
    normed, summed = _add_rms_norm(*problem, residual, out_dtype)
    return normed, summed


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last dimension, in fp32 and rounded once.

    `bias` is `[width]` in any float dtype, or None. The other arguments are `rms_norm`'s.
    """
    problem = _problem("layer_norm", x, weight, eps, zero_centered, out_dtype)
    require("layer_norm", OPTIONAL_TENSOR, bias=bias)
    out: Tensor = _layer_norm(*problem, bias, out_dtype)
    return out


_PROBLEM = "Tensor x, Tensor? weight, float eps, bool zero_centered"
_Gradients = tuple[Tensor | None, ...]


def _problem(
    op: str, x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, float, bool]:
    require(op, TENSOR, x=x)
    require(op, OPTIONAL_TENSOR, weight=weight)
    require(op, NUMBER, eps=eps)
    require(op, BOOL, zero_centered=zero_centered)
    if out_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"{op}: out_dtype must be torch.bfloat16, float16, float32 or None, but is {out_dtype!r}")
    return x, weight, eps, zero_centered


def _allocate_out(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=others[-1])


def _allocate_out_and_sum(*arguments: Any) -> tuple[Tensor, Tensor]:
    *_, residual, _out_dtype = arguments
    return _allocate_out(*arguments), residual.new_empty(residual.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    """Keeps the problem, with the sum in place of `x` if there is one, and the dtype of each gradient."""
    x, weight, eps, zero_centered, *_ = inputs
    ctx.set_materialize_grads(False)
    ctx.dtypes = [each.dtype if isinstance(each, Tensor) and each.requires_grad else None for each in inputs]
    save_arguments(ctx, x if isinstance(output, Tensor) else output[1], weight, eps, zero_centered)


def _differentiate_rms(ctx: Any, grad_out: Tensor | None) -> _Gradients:
    if grad_out is None:
        return (None,) * 5
    x_dtype, weight_dtype, *_ = ctx.dtypes
    grad_x, grad_weight, _ = _rms_backward(*restore_arguments(ctx), grad_out, None, x_dtype, weight_dtype, None)
    return grad_x, grad_weight, None, None, None


def _differentiate_add_rms(ctx: Any, grad_out: Tensor | None, grad_summed: Tensor | None) -> _Gradients:
    if grad_out is None:
        return grad_summed, None, None, None, grad_summed, None
    x_dtype, weight_dtype, _, _, residual_dtype, _ = ctx.dtypes
    # As with any sum, both terms get the very same tensor if their dtypes allow.
    is_shared = residual_dtype == x_dtype
    grad_x, grad_weight, grad_residual = _rms_backward(
        *restore_arguments(ctx), grad_out, grad_summed, x_dtype, weight_dtype, None if is_shared else residual_dtype
    )
    return grad_x, grad_weight, None, None, grad_x if is_shared else grad_residual, None


def _differentiate_layer(ctx: Any, grad_out: Tensor | None) -> _Gradients:
    if grad_out is None:
        return (None,) * 6
    x_dtype, weight_dtype, _, _, bias_dtype, _ = ctx.dtypes
    gradients = _layer_backward(*restore_arguments(ctx), grad_out, x_dtype, weight_dtype, bias_dtype)
    grad_x, grad_weight, grad_bias = gradients
    return grad_x, grad_weight, None, None, grad_bias, None


def _define_backward(name: str, upstream: str, third: str) -> Callable[..., Any]:
    """The last three arguments are the dtypes of the three gradients, with None for one that isn't wanted."""

    def allocate(x: Tensor, *others: Any) -> _Gradients:
        shapes = x.shape, x.shape[-1:], x.shape if third == "residual" else x.shape[-1:]
        wanted = zip(shapes, others[-3:], strict=True)
        return tuple(None if dtype is None else x.new_empty(shape, dtype=dtype) for shape, dtype in wanted)

    return define_op(
        f"{name}({_PROBLEM}, {upstream}, ScalarType? x_dtype, ScalarType? weight_dtype, ScalarType? {third}_dtype)"
        f" -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_{third})",
        allocate=allocate,
        run=lambda gradients, *args: prepare_call(name, *args[:-3], *gradients)(),
    )


_rms_norm = define_op(
    f"rms_norm({_PROBLEM}, ScalarType? out_dtype) -> Tensor",
    allocate=_allocate_out,
    run=lambda out, *args: prepare_call("rms_norm", *args[:-1], out)(),
    setup_context=_save,
    backward=_differentiate_rms,
)
_add_rms_norm = define_op(
    f"add_rms_norm({_PROBLEM}, Tensor residual, ScalarType? out_dtype) -> (Tensor normed, Tensor summed)",
    allocate=_allocate_out_and_sum,
    run=lambda outputs, *args: prepare_call("add_rms_norm", *args[:-1], *outputs)(),
    setup_context=_save,
    backward=_differentiate_add_rms,
)
_layer_norm = define_op(
    f"layer_norm({_PROBLEM}, Tensor? bias, ScalarType? out_dtype) -> Tensor",
    allocate=_allocate_out,
    run=lambda out, *args: prepare_call("layer_norm", *args[:-1], out)(),
    setup_context=_save,
    backward=_differentiate_layer,
)
_rms_backward = _define_backward("rms_norm_backward", "Tensor grad_out, Tensor? grad_summed", "residual")
_layer_backward = _define_backward("layer_norm_backward", "Tensor grad_out", "bias")
