"""The experts' products: one linear layer, and the whole gated MLP."""

from functools import partial

import torch
from torch import Tensor

from arcweld._arguments import OPTIONAL_TENSOR, TENSOR, autocast_operand, needs_gradient, require
from arcweld._layer.activation import GATE_SCHEMA, Swiglu, gate_arguments
from arcweld._library import Args, Op, like
from arcweld._moe.plan import PLAN_SCHEMA, RANGES_SCHEMA, MoePlan, check_plan, moe_plan, require_plan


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
    require_plan("grouped_linear", plan, x=x)
    x, weight = autocast_operand(x), autocast_operand(weight)
    out: Tensor = _linear(x=x, weight=weight, bias=bias, begins=plan.begins, ends=plan.ends)
    return out


def moe_mlp(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    kind: str | Swiglu = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' `down(f(gate(x)) * up(x))`.

    Besides its inputs, it keeps only each slot's gate and up for backward.

    Args:
        x: `[..., H]`, in bfloat16, float16 or float32.
        expert_ids: `[..., k]`, int32 or int64. An id below 0, or from `E` up, is a skipped slot.
        weights: `[..., k]`, the router's, in any of those float dtypes.
        gate_up: `[E, 2 * F, H]`, in the dtype of `x`. One that is stored as `[E, H, 2 * F]` is passed as its `.mT`.
        down: `[E, H, F]`, likewise.
        kind: As for `gated_activation`.
        interleaved: Whether the `2 * F` features are gate, up, gate, up, and so on. Otherwise the gate half is first.
        gate_up_bias: `[E, 2 * F]`, in any of those float dtypes.
        down_bias: `[E, H]`, likewise. The router's weight multiplies it too.
    """
    require("moe_mlp", TENSOR, x=x, expert_ids=expert_ids, weights=weights, gate_up=gate_up, down=down)
    require("moe_mlp", OPTIONAL_TENSOR, gate_up_bias=gate_up_bias, down_bias=down_bias)
    if gate_up.ndim != 3:
        raise ValueError(f"moe_mlp: gate_up must have shape [E, 2 * F, H], but has shape {list(gate_up.shape)}")
    plan = moe_plan(expert_ids, gate_up.shape[0])
    out: Tensor = _mlp(
        x=autocast_operand(x),
        weights=weights,
        gate_up=autocast_operand(gate_up),
        down=autocast_operand(down),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        rows=plan.rows,
        begins=plan.begins,
        ends=plan.ends,
        **gate_arguments(kind),
        interleaved=interleaved,
        wants_projected=needs_gradient(x, weights, gate_up, down, gate_up_bias, down_bias),
    )["out"]
    return out


def _allocate_linear(args: Args) -> Tensor:
    x: Tensor = args["x"]
    return x.new_empty((*x.shape[:1], *args["weight"].shape[1:2]))


def _allocate_projected(args: Args) -> Tensor:
    x: Tensor = args["x"]
    return x.new_empty((args["rows"].numel(), args["gate_up"].shape[1]))


def _allocate_in_order_of(name: str, args: Args) -> Tensor:
    """In the weight's own order if that has a contiguous matrix dimension, so that autograd needn't copy it."""
    weight: Tensor = args[name]
    gradient = torch.empty_like(weight)
    return gradient if gradient.stride(-1) == 1 or gradient.stride(-2) == 1 else weight.new_empty(weight.shape)


# A weight's gradient takes its strides from the weight's.
_BACKWARD_TAGS = (torch.Tag.needs_exact_strides,)
_LINEAR = f"Tensor x, Tensor weight, Tensor? bias, {RANGES_SCHEMA}"
_linear = Op(
    f"grouped_linear({_LINEAR}) -> Tensor out",
    results={"out": _allocate_linear},
    check=partial(check_plan, matrix="x"),
    backward=Op(
        f"grouped_linear_backward({_LINEAR}, Tensor grad_out, bool wants_grad_x, bool wants_grad_weight,"
        " bool wants_grad_bias) -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_bias)",
        results={"grad_weight": partial(_allocate_in_order_of, "weight")},
        tags=_BACKWARD_TAGS,
    ),
)
_MLP = (
    "Tensor x, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias,"
    f" {PLAN_SCHEMA}, {GATE_SCHEMA}, bool interleaved"
)
_mlp = Op(
    f"moe_mlp({_MLP}, bool wants_projected) -> (Tensor out, Tensor? projected)",
    results={"out": like("x"), "projected": _allocate_projected},
    backward=Op(
        f"moe_mlp_backward({_MLP}, Tensor projected, Tensor grad_out, bool wants_grad_x, bool wants_grad_weights,"
        " bool wants_grad_gate_up, bool wants_grad_down, bool wants_grad_gate_up_bias, bool wants_grad_down_bias)"
        " -> (Tensor? grad_x, Tensor? grad_weights, Tensor? grad_gate_up, Tensor? grad_down,"
        " Tensor? grad_gate_up_bias, Tensor? grad_down_bias)",
        results={f"grad_{name}": partial(_allocate_in_order_of, name) for name in ("gate_up", "down")},
        tags=_BACKWARD_TAGS,
    ),
)
