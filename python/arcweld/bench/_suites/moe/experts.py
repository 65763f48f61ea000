"""The experts' projections, and the whole layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import MoePlan, reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import EXPERT_TILE_ROWS, compiled_peers, expert_tiles, liger_peer
from arcweld.bench._suite import autograd_backward
from arcweld.bench._suites.moe.routing import route


def random_weight(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device).mul_(shape[-1] ** -0.5).requires_grad_()


def product_work(counts: Sequence[int], weight: Tensor) -> tuple[Work, Work]:
    """Forward, and all three products. Backward comes too late for a cache, so each moves its own operands."""
    _, width, depth = weight.shape
    inputs, outputs = (sum(counts) * size * weight.itemsize for size in (depth, width))
    used = sum(count > 0 for count in counts) * weight[0].nbytes
    flops = 2 * sum(counts) * width * depth
    both = Work(read=2 * (inputs + used + outputs), written=outputs + inputs + weight.nbytes, flops=3 * flops)
    return Work(read=inputs + used, written=outputs, flops=flops), both


def linear_case(tokens: int, k: int, experts: int, depth: int, width: int, skew: int, **placement: Any) -> Case:
    expert_ids, _ = route(tokens, k, experts, skew, placement["device"])
    plan = arcweld.moe_plan(expert_ids, experts)
    counts = tuple((plan.ends - plan.begins).tolist())
    x = torch.randn(plan.num_rows, depth, **placement).requires_grad_()
    weight = random_weight(experts, width, depth, **placement)
    forward, both = product_work(counts, weight)
    return Case(
        inputs={"x": x, "weight": weight, "plan": plan, "counts": counts},
        upstream=torch.randn(plan.num_rows, width, **placement),
        forward=forward,
        forward_backward=both,
    )


def reference_linear(x: Tensor, weight: Tensor, plan: MoePlan, counts: Sequence[int]) -> Tensor:
    """With a plan on the host, which a CUDA graph can capture."""
    return reference.grouped_linear(x, weight, MoePlan.from_counts(torch.tensor(counts), plan.num_rows))


@torch.no_grad()
def loop(x: Tensor, weight: Tensor, plan: MoePlan, counts: Sequence[int]) -> Tensor:
    """The best case for a product per expert: the host knows the sizes, and nothing is copied."""
    out = x.new_empty(len(x), weight.shape[1])
    for rows, matrix, result in zip(x.split(counts), weight, out.split(counts), strict=True):
        torch.mm(rows, matrix.T, out=result)
    return out


@torch.no_grad()
def loop_backward(
    _outputs: Any, upstream: Sequence[Tensor], x: Tensor, weight: Tensor, plan: MoePlan, counts: Sequence[int]
) -> None:
    x.grad, weight.grad = loop(upstream[0], weight.mT, plan, counts), torch.empty_like(weight)
    for gradient, rows, result in zip(upstream[0].split(counts), x.split(counts), weight.grad, strict=True):
        torch.mm(gradient.T, rows, out=result)


def grouped_mm(x: Tensor, weight: Tensor, plan: MoePlan, counts: Sequence[int]) -> Tensor:
    return functional.grouped_mm(x, weight.mT, offs=plan.ends)


def up_and_down(tokens: int, k: int, experts: int, width: int, inner: int, skew: int = 0) -> list[tuple[int, ...]]:
    return [(tokens, k, experts, width, inner, skew), (tokens, k, experts, inner, width, skew)]


grouped_linear = Suite(
    "grouped_linear",
    dims=["T", "k", "E", "K", "N", "skew"],
    shapes=[
        *up_and_down(4096, 2, 8, 4096, 14336),
        *up_and_down(4096, 2, 8, 4096, 14336, skew=1),
        *up_and_down(4096, 2, 8, 8192, 28672),
    ],
    cpu_shapes=[*up_and_down(512, 2, 4, 512, 1024), (512, 2, 4, 512, 1024, 1)],
    case=linear_case,
    reference=reference_linear,
    floor=Variant(
        "all rows by one weight",
        lambda x, weight, **_: functional.linear(x, weight),
        prepare=lambda weight, **_: {"weight": weight[0]},
    ),
    floor_runs_backward=True,
    variants=[
        Variant("arcweld", lambda x, weight, plan, counts: arcweld.grouped_linear(x, weight, plan)),
        Variant("loop", loop, backward=loop_backward, peer=True),
        Variant("grouped_mm", grouped_mm, peer=True),
    ],
)

# These are bound by memory, so the default floor moves the weights.
grouped_linear_few_rows = replace(
    grouped_linear,
    name="grouped_linear_few_rows",
    shapes=[
        *up_and_down(4096, 2, 64, 4096, 1792),
        *up_and_down(4096, 2, 64, 4096, 1792, skew=1),
        *up_and_down(16, 2, 8, 4096, 14336),
    ],
    cpu_shapes=up_and_down(16, 2, 8, 512, 1024),
    floor=None,
)


def mlp_case(tokens: int, k: int, experts: int, width: int, inner: int, skew: int, **placement: Any) -> Case:
    expert_ids, weights = route(tokens, k, experts, skew, placement["device"])
    x = torch.randn(tokens, width, **placement).requires_grad_()
    gate_up = random_weight(experts, 2 * inner, width, **placement)
    down = random_weight(experts, width, inner, **placement)
    weights = weights.to(x.dtype).requires_grad_()
    used = len(expert_ids.unique()) * (gate_up[0].nbytes + down[0].nbytes)
    flops = 6 * tokens * k * width * inner
    return Case(
        inputs={"x": x, "expert_ids": expert_ids, "weights": weights, "gate_up": gate_up, "down": down},
        upstream=torch.randn_like(x),
        forward=Work(read=x.nbytes + used, written=x.nbytes, flops=flops),
        forward_backward=Work(
            read=2 * (x.nbytes + used), written=2 * x.nbytes + gate_up.nbytes + down.nbytes, flops=3 * flops
        ),
    )


def separate_ops(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    plan = arcweld.moe_plan(expert_ids, len(down))
    project = partial(arcweld.grouped_linear, plan=plan)
    activated = arcweld.gated_activation(project(arcweld.moe_dispatch(x, plan), gate_up))
    return arcweld.moe_combine(project(activated, down), weights, plan)


class Experts:
    """What transformers' function reads of its module."""

    has_gate = True
    has_bias = is_transposed = has_post_expert_norm = _is_expert_parallel = False
    _apply_gate = staticmethod(reference.gated_activation)

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self.num_experts, self.gate_up_proj, self.down_proj = len(down), gate_up, down


def transformers_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    experts: Any = Experts(gate_up, down)
    return grouped_mm_experts_forward(experts, x, expert_ids, weights)


def liger_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, expert_ids.int(), weights)


tuned_tiles = expert_tiles(EXPERT_TILE_ROWS)

moe_mlp = Suite(
    "moe_mlp",
    dims=["T", "k", "E", "H", "F", "skew"],
    shapes=[
        (8192, 8, 128, 2048, 768, 0),
        (8192, 8, 128, 2048, 768, 1),
        (16, 8, 128, 2048, 768, 0),
        (32768, 8, 128, 4096, 512, 0),
    ],
    cpu_shapes=[(256, 4, 8, 256, 128, 0), (256, 4, 8, 256, 128, 1)],
    case=mlp_case,
    reference=reference.moe_mlp,
    variants=[
        Variant("arcweld", arcweld.moe_mlp),
        Variant("arcweld-separate", separate_ops),
        Variant("transformers", transformers_experts, peer=True, requires="transformers.integrations.moe"),
        *compiled_peers(transformers_experts, requires="transformers.integrations.moe"),
        liger_peer("liger", liger_experts),
        liger_peer("liger-tuned", tuned_tiles(liger_experts), backward=tuned_tiles(autograd_backward)),
    ],
)
