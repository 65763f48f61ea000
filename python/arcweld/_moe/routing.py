"""Moves tokens to their experts' rows, and back."""

from functools import partial

from torch import Tensor

from arcweld._arguments import TENSOR, require
from arcweld._library import Args, Op
from arcweld._moe.plan import PLAN_SCHEMA, MoePlan, check_plan, require_plan


def moe_dispatch(x: Tensor, plan: MoePlan) -> Tensor:
    """Copies each token to its rows. Its gradient is the sum of theirs, in fp32 and in slot order.

    Args:
        x: `[..., H]`, with the leading dimensions of the plan's `expert_ids`, in bfloat16, float16 or float32.
        plan: From `moe_plan`.

    Returns:
        `[plan.num_rows, H]`, with zeros in the rows that nobody owns.
    """
    out: Tensor = _dispatch(x=x, **_plan_tensors("moe_dispatch", plan), num_rows=plan.num_rows)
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
    require("moe_combine", TENSOR, y=y)
    out: Tensor = _combine(y=y, weights=weights, **_plan_tensors("moe_combine", plan, y=y))
    return out


def _plan_tensors(op: str, plan: MoePlan, **matrices: Tensor) -> Args:
    require_plan(op, plan, **matrices)
    if plan.rows is None:
        raise ValueError(f"{op}: plan must come from moe_plan: one from counts doesn't say which token each row is")
    return {"rows": plan.rows, "begins": plan.begins, "ends": plan.ends}


def _allocate_rows(args: Args) -> Tensor:
    x: Tensor = args["x"]
    return x.new_empty((args["num_rows"], *x.shape[-1:]))


def _allocate_tokens(args: Args, *, matrix: str) -> Tensor:
    source: Tensor = args[matrix]
    return source.new_empty((*args["rows"].shape[:-1], *source.shape[-1:]))


def _keep_y_for_the_weights(args: Args) -> Args:
    """Only their gradient reads `y`. Without it, a stand-in of one element lets `y` be freed."""
    y = args["y"]
    return {} if args["weights"].requires_grad else {"y": y.new_empty(()).expand(y.shape)}


_dispatch = Op(
    f"moe_dispatch(Tensor x, {PLAN_SCHEMA}, SymInt num_rows) -> Tensor out",
    results={"out": _allocate_rows},
    check=partial(check_plan, matrix="out"),
    backward=Op(
        f"moe_dispatch_backward(Tensor grad_out, {PLAN_SCHEMA}) -> Tensor grad_x",
        results={"grad_x": partial(_allocate_tokens, matrix="grad_out")},
    ),
)
_COMBINE = f"Tensor y, Tensor weights, {PLAN_SCHEMA}"
_combine = Op(
    f"moe_combine({_COMBINE}) -> Tensor out",
    results={"out": partial(_allocate_tokens, matrix="y")},
    check=partial(check_plan, matrix="y"),
    backward=Op(
        f"moe_combine_backward({_COMBINE}, Tensor grad_out, bool wants_grad_y, bool wants_grad_weights)"
        " -> (Tensor? grad_y, Tensor? grad_weights)"
    ),
    keep=_keep_y_for_the_weights,
)
