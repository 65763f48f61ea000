"""Moves tokens to their experts' rows, and back."""

from typing import Any

from torch import Tensor

from arcweld._arguments import TENSOR, require
from arcweld._library import allocate_gradient, call_native, define_op
from arcweld._moe.plan import MoePlan, check_plan, require_plan


def moe_dispatch(x: Tensor, plan: MoePlan) -> Tensor:
    """Copies each token to its rows. Its gradient is the sum of theirs, in fp32 and in slot order.

    Args:
        x: `[..., H]`, with the leading dimensions of the plan's `expert_ids`, in bfloat16, float16 or float32.
        plan: From `moe_plan`.

    Returns:
        `[plan.num_rows, H]`, with zeros in the rows that nobody owns.
    """
    require("moe_dispatch", TENSOR, x=x)
    out: Tensor = _dispatch(x, *_plan_tensors("moe_dispatch", plan), plan.num_rows)
    return out


def moe_combine(y: Tensor, weights: Tensor, plan: MoePlan) -> Tensor:
    """Each token's sum of `weights[t, i] * y[plan.rows[t, i]]`, in fp32 and in slot order. Differentiable in both.

    Args:
        y: `[plan.num_rows, H]`, in bfloat16, float16 or float32. The rows that nobody owns reach no result.
        weights: `[..., k]` like the plan's `expert_ids`, in any of those dtypes. Nor does a skipped slot's.
        plan: From `moe_plan`.

    Returns:
        `[..., H]`, in the dtype of `y`.
    """
    require("moe_combine", TENSOR, y=y, weights=weights)
    out: Tensor = _combine(y, weights, *_plan_tensors("moe_combine", plan, y=y))
    return out


def _plan_tensors(op: str, plan: MoePlan, **matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_plan(op, plan, **matrices)
    if plan.rows is None:
        raise ValueError(f"{op}: plan must come from moe_plan: one from counts doesn't say which token each row is")
    return plan.rows, plan.begins, plan.ends


def _allocate_tokens(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix.new_empty((*rows.shape[:-1], *matrix.shape[-1:]))


def _run_dispatch(out: Tensor, x: Tensor, rows: Tensor, begins: Tensor, ends: Tensor, num_rows: int) -> None:
    check_plan("moe_dispatch", rows, begins, ends, num_rows)
    call_native("moe_dispatch", x, rows, begins, ends, out)


def _run_combine(out: Tensor, y: Tensor, weights: Tensor, rows: Tensor, begins: Tensor, ends: Tensor) -> None:
    check_plan("moe_combine", rows, begins, ends, y.shape[0])
    call_native("moe_combine", y, weights, rows, begins, ends, out)


def _differentiate_dispatch(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return _dispatch_backward(grad_out, *ctx.saved_tensors), None, None, None, None


def _save_for_combine(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    y, weights, *plan = inputs
    # Only the weights' gradient reads `y`. Without it, a stand-in of one element lets `y` be freed.
    ctx.save_for_backward(y if weights.requires_grad else y.new_empty(()).expand(y.shape), weights, *plan)


def _differentiate_combine(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_combine_backward(*ctx.saved_tensors, grad_out, *ctx.needs_input_grad[:2]), None, None, None


def _allocate_gradients(y: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor | None, Tensor | None]:
    *_, wants_y, wants_weights = others
    return allocate_gradient(y, wants_y), allocate_gradient(weights, wants_weights)


_PLAN = "Tensor rows, Tensor begins, Tensor ends"
_dispatch = define_op(
    f"moe_dispatch(Tensor x, {_PLAN}, SymInt num_rows) -> Tensor",
    allocate=lambda x, *others: x.new_empty((others[-1], *x.shape[-1:])),
    run=_run_dispatch,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:-1]),
    backward=_differentiate_dispatch,
)
_dispatch_backward = define_op(
    f"moe_dispatch_backward(Tensor grad_out, {_PLAN}) -> Tensor",
    allocate=lambda grad_out, rows, *_: _allocate_tokens(grad_out, rows),
    run=lambda grad_x, *args: call_native("moe_dispatch_backward", *args, grad_x),
)
_combine = define_op(
    f"moe_combine(Tensor y, Tensor weights, {_PLAN}) -> Tensor",
    allocate=lambda y, _weights, rows, *_: _allocate_tokens(y, rows),
    run=_run_combine,
    setup_context=_save_for_combine,
    backward=_differentiate_combine,
)
_combine_backward = define_op(
    f"moe_combine_backward(Tensor y, Tensor weights, {_PLAN}, Tensor grad_out, bool wants_y, bool wants_weights)"
    " -> (Tensor? grad_y, Tensor? grad_weights)",
    allocate=_allocate_gradients,
    run=lambda gradients, *args: call_native("moe_combine_backward", *args[:-2], *gradients),
)
