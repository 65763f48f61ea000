"""Plans, dispatch and combine. A `skew` of 0 routes uniformly. With `s`, expert `e` is `(e + 1)**s` times rarer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import MoePlan, reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import pytorch_peers

SHAPES = [
    (4096, 2, 8, 4096, 0),
    (4096, 2, 8, 8192, 0),
    (4096, 2, 64, 4096, 0),
    (4096, 2, 64, 4096, 1),
    (8192, 8, 128, 2048, 1),
    (32, 8, 128, 2048, 0),
]


def route(tokens: int, k: int, experts: int, skew: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's `k` different experts, and their float32 weights."""
    popularity = torch.arange(1.0, experts + 1, device=device) ** -skew
    expert_ids = torch.multinomial(popularity.expand(tokens, experts), k)
    return expert_ids, torch.randn(tokens, k, device=device).softmax(-1)


def plan_case(tokens: int, k: int, experts: int, skew: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    expert_ids, _ = route(tokens, k, experts, skew, device)
    return Case(
        inputs={"expert_ids": expert_ids, "num_experts": experts},
        forward=Work(read=expert_ids.nbytes, written=4 * (tokens * k + 2 * experts)),
    )


def dispatch_case(
    tokens: int, k: int, experts: int, width: int, skew: int, *, dtype: torch.dtype, device: torch.device
) -> Case:
    expert_ids, _ = route(tokens, k, experts, skew, device)
    x = torch.randn(tokens, width, dtype=dtype, device=device)
    return Case(
        inputs={"x": x.requires_grad_(), "plan": arcweld.moe_plan(expert_ids, experts)},
        upstream=torch.randn(tokens * k, width, dtype=dtype, device=device),
        forward=Work(read=x.nbytes, written=k * x.nbytes),
        forward_backward=Work(read=(k + 1) * x.nbytes, written=(k + 1) * x.nbytes),
    )


def combine_case(
    tokens: int, k: int, experts: int, width: int, skew: int, *, dtype: torch.dtype, device: torch.device
) -> Case:
    expert_ids, weights = route(tokens, k, experts, skew, device)
    y = torch.randn(tokens * k, width, dtype=dtype, device=device)
    upstream = torch.randn(tokens, width, dtype=dtype, device=device)
    plan = arcweld.moe_plan(expert_ids, experts)
    return Case(
        inputs={"y": y.requires_grad_(), "weights": weights.to(dtype).requires_grad_(), "plan": plan},
        upstream=upstream,
        forward=Work(read=y.nbytes, written=upstream.nbytes),
        forward_backward=Work(read=2 * y.nbytes + upstream.nbytes, written=y.nbytes + upstream.nbytes),
    )


def tensors_of(make_plan: Callable[..., MoePlan]) -> Callable[..., tuple[Any, ...]]:
    def run(expert_ids: Tensor, num_experts: int) -> tuple[Any, ...]:
        plan = make_plan(expert_ids, num_experts)
        return plan.rows, plan.begins, plan.ends

    return run


# The peers know that no slot is skipped, and that there is no padding.
def eager_plan(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ids, order = expert_ids.flatten().sort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    bounds = torch.searchsorted(ids, torch.arange(num_experts + 1, device=ids.device), out_int32=True)
    return rows.view(expert_ids.shape).int(), bounds[:-1], bounds[1:]


def peer_indices(plan: MoePlan, **_: Tensor) -> dict[str, Tensor]:
    assert plan.rows is not None
    rows = plan.rows.flatten().long()
    return {"row_of_slot": rows, "token_of_row": rows.argsort() // plan.rows.shape[-1]}


def eager_dispatch(x: Tensor, token_of_row: Tensor, **_: Any) -> Tensor:
    return x.index_select(0, token_of_row)


def eager_combine(y: Tensor, weights: Tensor, row_of_slot: Tensor, **_: Any) -> Tensor:
    return (y.index_select(0, row_of_slot).view(*weights.shape, -1) * weights[..., None]).sum(1)


moe_plan = Suite(
    "moe_plan",
    dims=["T", "k", "E", "skew"],
    shapes=[(8192, 8, 128, 0), (8192, 8, 128, 1), (4096, 2, 8, 0), (32, 8, 128, 0), (262144, 8, 1024, 1)],
    cpu_shapes=[(8192, 8, 128, 0), (32, 8, 128, 0)],
    case=plan_case,
    reference=tensors_of(reference.moe_plan),
    outputs=["rows", "begins", "ends"],
    variants=[Variant("arcweld", tensors_of(arcweld.moe_plan)), *pytorch_peers(eager_plan)],
)
moe_dispatch = Suite(
    "moe_dispatch",
    dims=["T", "k", "E", "H", "skew"],
    shapes=SHAPES,
    cpu_shapes=[(1024, 2, 8, 2048, 0), (512, 8, 128, 2048, 1)],
    case=dispatch_case,
    reference=reference.moe_dispatch,
    variants=[Variant("arcweld", arcweld.moe_dispatch), *pytorch_peers(eager_dispatch, prepare=peer_indices)],
)
moe_combine = Suite(
    "moe_combine",
    dims=moe_dispatch.dims,
    shapes=SHAPES,
    cpu_shapes=moe_dispatch.cpu_shapes,
    case=combine_case,
    reference=reference.moe_combine,
    variants=[Variant("arcweld", arcweld.moe_combine), *pytorch_peers(eager_combine, prepare=peer_indices)],
)
