"""Rotary position embeddings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import BOOL, OPTIONAL_TENSOR, TENSOR, needs_gradient, require
from arcweld._library import (
    _library,
    allocate_like,
    call_native,
    define_op,
    define_writing_op,
    restore_arguments,
    save_arguments,
)
from arcweld._modes import is_checked
from arcweld._native import native


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """Rotates each pair among the first `R` elements of every head. The others pass through.

        y1 = x1 * cos - x2 * sin        y2 = x2 * cos + x1 * sin

    Args:
        x: `[B, S, heads, D]` or `[S, heads, D]`, with any strides. The only argument that gets a gradient.
        cos: `[S, R/2]` or `[B, S, R/2]`, or with `positions` `[P, R/2]`. `R` is at most `D`. It may have another float
            dtype than `x`. Here and in `positions`, a batch size of 1 serves every sequence.
        sin: Like `cos`. The two need not have unit norm.
        positions: `[S]` or `[B, S]`, int32 or int64: each token's row of the tables. One outside `[0, P)` raises
            `IndexError` on the CPU. On a GPU the whole token becomes NaN and its gradient 0, unless the call is under
            `arcweld.checked()`.
        interleaved: Pairs element `2i` with `2i + 1`, and not `i` with `i + R/2`.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.
    """
    out: Tensor = _forward(*_arguments("rotary", x, cos, sin, positions, interleaved))
    return out


def rotary_(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`rotary` in place. Returns `x`, which must not overlap itself or the other arguments.

    Autograd treats it as one of PyTorch's own in-place ops. So if `x` needs a gradient, it may be a slice or a
    transpose of a layer's output, but not a leaf, nor one of the results of `split`, `chunk` or `unbind`.
    """
    arguments = _arguments("rotary_", x, cos, sin, positions, interleaved)
    (torch.ops.arcweld.rotary_.default if needs_gradient(x) else _write)(*arguments)
    return x


def _arguments(op: str, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> Any:
    require(op, TENSOR, x=x, cos=cos, sin=sin)
    require(op, OPTIONAL_TENSOR, positions=positions)
    require(op, BOOL, interleaved=interleaved)
    if cos.requires_grad or sin.requires_grad:
        cos, sin = cos.detach(), sin.detach()
    return x, cos, sin, positions, interleaved


def _check_positions(op: str, _x: Tensor, cos: Tensor, _sin: Tensor, positions: Tensor | None, *_: bool) -> None:
    if positions is not None and cos.ndim == 2:  # The op itself refuses any other.
        native.check_positions(op, positions.cpu(), len(cos))


def _run_forward(out: Tensor, *arguments: Any) -> None:
    if is_checked() and out.is_cuda:
        _check_positions("rotary", *arguments)
    call_native("rotary", *arguments, out)


def _run_backward(grad_x: Tensor, *arguments: Any) -> None:
    call_native("rotary_backward", *arguments, grad_x)


def _save_angles(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_arguments(ctx, *inputs[1:])


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad_out, *restore_arguments(ctx)), None, None, None, None


class _RotatedInPlace(torch.autograd.Function):
    """Adds a rotation that has already been written to the history of `x`, and of the tensor that it is a view of."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *angles: Any) -> Tensor:
        ctx.mark_dirty(x)
        save_arguments(ctx, *angles)
        return x

    backward = staticmethod(_differentiate)


def _require_rewritable_history(x: Tensor) -> None:
    """PyTorch's rules for an in-place op, which `mark_dirty` would apply only after the write."""
    if (x if x._base is None else x._base).is_leaf:
        raise RuntimeError("rotary_: x must not be a leaf that requires grad, or a view of one: use rotary")
    autograd: Any = torch._C._autograd
    if x._base is not None and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT:
        raise RuntimeError(
            "rotary_: x is a view that autograd can't follow in place, such as a result of split, chunk or unbind, "
            "or one made with gradients off: take it by slicing, or use rotary"
        )


def _write_under_autograd(x: Tensor, *angles: Any) -> None:
    """The op's autograd kernel. Dynamo can't trace `mark_dirty`, and doesn't look in here."""
    is_recorded = needs_gradient(x)
    if is_recorded:
        _require_rewritable_history(x)
    with torch._C._AutoDispatchBelowAutograd():
        torch.ops.arcweld.rotary_.default(x, *angles)
    if is_recorded:
        _RotatedInPlace.apply(x, *angles)  # type: ignore[no-untyped-call,unused-ignore]


_ANGLES = "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"
_forward = define_op(
    f"rotary(Tensor x, {_ANGLES}) -> Tensor",
    allocate=allocate_like,
    run=_run_forward,
    setup_context=_save_angles,
    backward=_differentiate,
)
_backward = define_op(
    f"rotary_backward(Tensor grad_out, {_ANGLES}) -> Tensor", allocate=allocate_like, run=_run_backward
)
_write = define_writing_op(
    f"rotary_(Tensor(a!) x, {_ANGLES}) -> ()", check_indices=partial(_check_positions, "rotary_")
)
_library.impl("rotary_", _write_under_autograd, "Autograd")
