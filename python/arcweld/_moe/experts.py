"""The experts' products: one linear layer, and the whole gated MLP."""

from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import OPTIONAL_TENSOR, STRING, TENSOR, autocast_operand, needs_gradient, require
from arcweld._library import allocate_gradient, define_op, prepare_call, restore_arguments, save_arguments, save_inputs
from arcweld._moe.plan import MoePlan, check_plan, moe_plan, require_plan


def grouped_linear(x: Tensor, weight: Tensor, plan: MoePlan, bias: Tensor | None = None) -> Tensor:
    """`x[r] @ weight[e].T + bias[e]`, for the expert `e` that owns each row `r`. Sums are fp32, rounded once.

    Args:
        x: `[plan.num_rows, K]`, in bfloat16, float16 or float32. The rows that nobody owns are never read.
        weight: `[E, N, K]`, in the same dtype. Any view with one of its last two strides 1 runs at full speed.
        plan: From `moe_plan` or `MoePlan.from_counts`.
        bias: `[E, N]`, in any of those dtypes.

    Returns:
        `[plan.num_rows, N]`, with zeros in the rows that nobody owns.
    """
    require("grouped_linear", TENSOR, x=x, weight=weight)
    require("grouped_linear", OPTIONAL_TENSOR, bias=bias)
    require_plan("grouped_linear", plan, x=x)
    out: Tensor = _linear(autocast_operand(x), autocast_operand(weight), bias, plan.begins, plan.ends)
    return out


def moe_mlp(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, kind: str = "silu"
) -> Tensor:
    """Each token's weighted sum of its experts' `down(f(gate(x)) * up(x))`.

    Besides its inputs, it keeps only each slot's gate and up for backward.

    Args:
        x: `[..., H]`, in bfloat16, float16 or float32.
        expert_ids: `[..., k]`, int32 or int64. An id below 0, or from `E` up, is a skipped slot.
        weights: `[..., k]`, the router's, in any of those float dtypes.
        gate_up: `[E, 2 * F, H]`, gate half first, in the dtype of `x`.
        down: `[E, H, F]`, in the dtype of `x`.
        kind: As for `activation`.
    """
    require("moe_mlp", TENSOR, x=x, expert_ids=expert_ids, weights=weights, gate_up=gate_up, down=down)
    require("moe_mlp", STRING, kind=kind)
    if gate_up.ndim != 3:
        raise ValueError(f"moe_mlp: gate_up must have shape [E, 2 * F, H], but has shape {list(gate_up.shape)}")
    plan = moe_plan(expert_ids, gate_up.shape[0])
    operands = (autocast_operand(x), weights, autocast_operand(gate_up), autocast_operand(down))
    out: Tensor = _mlp(*operands, plan.rows, plan.begins, plan.ends, kind, needs_gradient(*operands))[0]
    return out


def _allocate_weight_gradient(weight: Tensor, is_wanted: bool) -> Tensor | None:
    """In the weight's own order if that has a contiguous matrix dimension, so that autograd needn't copy it."""
    if not is_wanted:
        return None
    gradient = torch.empty_like(weight)
    return gradient if gradient.stride(-1) == 1 or gradient.stride(-2) == 1 else weight.new_empty(weight.shape)


def _run_linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, begins: Tensor, ends: Tensor) -> None:
    run = prepare_call("grouped_linear", x, weight, bias, begins, ends, out)
    check_plan("grouped_linear", None, begins, ends, x.shape[0])
    run()


def _allocate_linear_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> tuple[Any, ...]:
    *_, wants_x, wants_weight, wants_bias = others
    return (
        allocate_gradient(x, wants_x),
        _allocate_weight_gradient(weight, wants_weight),
        allocate_gradient(bias, wants_bias),
    )


def _differentiate_linear(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_linear_backward(*restore_arguments(ctx), grad_out, *ctx.needs_input_grad[:3]), None, None


def _allocate_mlp(
    x: Tensor, _weights: Tensor, gate_up: Tensor, _down: Tensor, rows: Tensor, *others: Any
) -> tuple[Tensor, Tensor | None]:
    *_, is_training = others
    return x.new_empty(x.shape), x.new_empty((rows.numel(), gate_up.shape[1])) if is_training else None


def _save_for_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, projected = output
    ctx.mark_non_differentiable(projected)
    ctx.set_materialize_grads(False)
    save_arguments(ctx, *inputs[:-1], projected)


def _allocate_mlp_gradients(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> tuple[Any, ...]:
    *_, wants_x, wants_weights, wants_gate_up, wants_down = others
    return (
        allocate_gradient(x, wants_x),
        allocate_gradient(weights, wants_weights),
        _allocate_weight_gradient(gate_up, wants_gate_up),
        _allocate_weight_gradient(down, wants_down),
    )


def _differentiate_mlp(ctx: Any, grad_out: Tensor | None, _grad_projected: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 9
    return *_mlp_backward(*restore_arguments(ctx), grad_out, *ctx.needs_input_grad[:4]), *(None,) * 5


_LINEAR = "Tensor x, Tensor weight, Tensor? bias, Tensor begins, Tensor ends"
_linear = define_op(
    f"grouped_linear({_LINEAR}) -> Tensor",
    allocate=lambda x, weight, *_: x.new_empty((*x.shape[:1], *weight.shape[1:2])),
    run=_run_linear,
    setup_context=save_inputs,
    backward=_differentiate_linear,
)
_linear_backward = define_op(
    f"grouped_linear_backward({_LINEAR}, Tensor grad_out, bool wants_x, bool wants_weight, bool wants_bias)"
    " -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_bias)",
    allocate=_allocate_linear_gradients,
    run=lambda gradients, *args: prepare_call("grouped_linear_backward", *args[:-3], *gradients)(),
    # The weight's gradient takes its strides from the weight's.
    tags=(torch.Tag.needs_exact_strides,),
)
_MLP = "Tensor x, Tensor weights, Tensor gate_up, Tensor down, Tensor rows, Tensor begins, Tensor ends, str kind"
_mlp = define_op(
    f"moe_mlp({_MLP}, bool is_training) -> (Tensor out, Tensor? projected)",
    allocate=_allocate_mlp,
    run=lambda outputs, *args: prepare_call("moe_mlp", *args[:-1], *outputs)(),
    setup_context=_save_for_mlp,
    backward=_differentiate_mlp,
)
_mlp_backward = define_op(
    f"moe_mlp_backward({_MLP}, Tensor projected, Tensor grad_out, bool wants_x, bool wants_weights, bool wants_gate_up,"
    " bool wants_down) -> (Tensor? grad_x, Tensor? grad_weights, Tensor? grad_gate_up, Tensor? grad_down)",
    allocate=_allocate_mlp_gradients,
    run=lambda gradients, *args: prepare_call("moe_mlp_backward", *args[:-4], *gradients)(),
    tags=(torch.Tag.needs_exact_strides,),
)
