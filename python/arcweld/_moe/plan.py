"""Which rows each expert owns, and which row each routed token goes to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import INTEGER, OPTIONAL_TENSOR, TENSOR, require
from arcweld._library import CONSTANTS, Args, Op, call_native

_MOST_EXPERTS = CONSTANTS["MoeRouting::kMaxExperts"]


@dataclass(frozen=True, kw_only=True, eq=False)
class MoePlan:
    """The layout of a `[num_rows, ...]` matrix that is sorted by expert. Its tensors are int32.

    Attributes:
        rows: Each slot's row, in the shape of `expert_ids`, and -1 for a skipped slot. None if made `from_counts`.
        begins: `[E]`. Expert `e` owns rows `[begins[e], ends[e])`.
        ends: `[E]`.
        num_rows: The matrix's rows, with those that nobody owns. It depends on shapes alone.
    """

    rows: Tensor | None
    begins: Tensor
    ends: Tensor
    num_rows: int

    @staticmethod
    def from_counts(counts: Tensor, num_rows: int) -> "MoePlan":
        """The plan of rows that are already sorted, for `grouped_linear`. Expert `e` has the next `counts[e]`.

        Args:
            counts: `[E]`, int32 or int64. A negative one, or a total above `num_rows`, raises `IndexError` on the CPU
                and under `arcweld.checked()`. Otherwise a GPU takes the former as 0, and cuts ranges at `num_rows`.
            num_rows: The matrix's rows. Nobody owns those beyond the total.
        """
        ranges = _from_counts(counts=counts, num_rows=num_rows, op="MoePlan.from_counts")
        return MoePlan(rows=None, **ranges, num_rows=num_rows)


# So that wrappers such as checkpointing and FSDP find the tensors in a plan.
_pytree.register_dataclass(MoePlan)


def moe_plan(expert_ids: Tensor, num_experts: int, *, pad_to: int = 1) -> MoePlan:
    """Gives each slot a row, by a stable sort on its expert. No token is dropped, and no size comes back to the host.

    Args:
        expert_ids: `[..., k]`, int32 or int64. An id below 0, or from `num_experts` up, is a skipped slot.
        num_experts: From 1 to 8192.
        pad_to: Each expert's rows begin at the next multiple of this.
    """
    require("moe_plan", INTEGER, num_experts=num_experts, pad_to=pad_to)
    # Outputs are sized from these two before C++ sees them.
    if not 1 <= num_experts <= _MOST_EXPERTS:
        raise ValueError(f"moe_plan: num_experts must be from 1 to {_MOST_EXPERTS}, but is {num_experts}")
    if pad_to < 1:
        raise ValueError(f"moe_plan: pad_to must be at least 1, but is {pad_to}")
    tensors = _plan(expert_ids=expert_ids, num_experts=num_experts, pad_to=pad_to)
    return MoePlan(**tensors, num_rows=rows_needed(expert_ids.numel(), num_experts, pad_to))


def rows_needed(slots: int, num_experts: int, pad_to: int) -> int:
    """C++'s `moe_num_rows`, for sizes that may be symbolic."""
    padded_experts = min(num_experts, slots)
    return (slots + padded_experts * (pad_to - 1)) // pad_to * pad_to


def require_plan(op: str, plan: MoePlan, /, **matrices: Tensor) -> None:
    """Raises `TypeError` unless `plan` is one, and `ValueError` unless each of `matrices` has its number of rows."""
    require(op, ("a MoePlan", (MoePlan,)), plan=plan)
    require(op, OPTIONAL_TENSOR, **{"plan.rows": plan.rows})
    require(op, TENSOR, **{"plan.begins": plan.begins, "plan.ends": plan.ends})
    require(op, INTEGER, **{"plan.num_rows": plan.num_rows})
    for name, matrix in matrices.items():
        if matrix.ndim != 2 or matrix.shape[0] != plan.num_rows:
            raise ValueError(
                f"{op}: the plan doesn't fit: {name} must be a matrix with plan.num_rows = {plan.num_rows} rows, "
                f"but has shape {list(matrix.shape)}"
            )


def check_plan(op: str, args: Args, *, matrix: str) -> None:
    """What `checked()` adds on a GPU. `matrix` names the argument or result whose rows the plan lays out."""
    plan = {name: None if args.get(name) is None else args[name].cpu() for name in ("begins", "ends", "rows")}
    call_native("check_plan", plan | {"num_rows": len(args[matrix]), "op": op})


def _allocate_rows(args: Args) -> Tensor:
    expert_ids: Tensor = args["expert_ids"]
    return expert_ids.new_empty(expert_ids.shape, dtype=torch.int32)


def _allocate_bounds(args: Args) -> Tensor:
    expert_ids: Tensor = args["expert_ids"]
    return expert_ids.new_empty(args["num_experts"], dtype=torch.int32)


def _allocate_counted_bounds(args: Args) -> Tensor:
    counts: Tensor = args["counts"]
    return counts.new_empty(counts.numel(), dtype=torch.int32)


def _check_counts(op: str, args: Args) -> None:
    _from_counts(counts=args["counts"].cpu(), num_rows=args["num_rows"], op=op)


RANGES_SCHEMA = "Tensor begins, Tensor ends"
PLAN_SCHEMA = f"Tensor rows, {RANGES_SCHEMA}"
_plan = Op(
    f"moe_plan(Tensor expert_ids, SymInt num_experts, SymInt pad_to) -> ({PLAN_SCHEMA})",
    results={"rows": _allocate_rows, "begins": _allocate_bounds, "ends": _allocate_bounds},
)
_from_counts = Op(
    f"moe_plan_from_counts(Tensor counts, SymInt num_rows, str op) -> ({RANGES_SCHEMA})",
    results={"begins": _allocate_counted_bounds, "ends": _allocate_counted_bounds},
    check=_check_counts,
)
