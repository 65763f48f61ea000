"""Routing tokens to experts. Skipped slots go through one spare row, at the end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from arcweld._moe.plan import MoePlan, rows_needed


def moe_plan(expert_ids: Tensor, num_experts: int, *, pad_to: int = 1) -> MoePlan:
    ids = expert_ids.flatten().long()
    is_skipped = (ids < 0) | (ids >= num_experts)
    ids = ids.masked_fill(is_skipped, num_experts)
    counts = ids.new_zeros(num_experts + 1).scatter_add(0, ids, torch.ones_like(ids))
    padding = -counts % pad_to
    padding_before = padding.cumsum(0) - padding
    rows = ids.argsort(stable=True).argsort() + padding_before[ids]
    ends = counts.cumsum(0) + padding_before
    return MoePlan(
        rows=rows.masked_fill(is_skipped, -1).view(expert_ids.shape).int(),
        begins=(ends - counts)[:-1].int(),
        ends=ends[:-1].int(),
        num_rows=rows_needed(ids.numel(), num_experts, pad_to),
    )


def moe_dispatch(x: Tensor, plan: MoePlan) -> Tensor:
    rows = _rows(plan)
    copies = x.unsqueeze(-2).expand(*rows.shape, -1)
    return x.new_zeros(plan.num_rows + 1, x.shape[-1]).index_put((rows,), copies)[:-1]


def moe_combine(y: Tensor, weights: Tensor, plan: MoePlan) -> Tensor:
    """`arcweld.moe_combine`, in the wider of the dtypes of `y` and `weights`."""
    rows = _rows(plan)
    terms = weights.masked_fill(rows < 0, 0).unsqueeze(-1) * pad(y, (0, 0, 0, 1))[rows]
    return terms.sum(-2, dtype=terms.dtype).to(y.dtype)


def _rows(plan: MoePlan) -> Tensor:
    if plan.rows is None:
        raise ValueError("plan must come from moe_plan")
    return plan.rows.long()
