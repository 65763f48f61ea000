"""One linear layer, beside cuBLAS."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import Lora, reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import pytorch_peers
from arcweld.bench._suites.moe.experts import random_weight

LORA_SCALE = 2.0
# (N, K) of gate and up together, down, and the attention's inputs and output: in Qwen3-1.7B, then in Qwen3-8B.
WEIGHTS = [
    *[(12288, 2048), (2048, 6144), (4096, 2048), (2048, 2048)],
    *[(24576, 4096), (4096, 12288), (6144, 4096), (4096, 4096)],
]


def products_work(x: Tensor, out_bytes: int, *weights: Tensor) -> dict[str, Any]:
    """A `Case`'s work, where every row of `x` meets each weight once. Results between products count for nothing."""
    trained = [weight for weight in weights if weight.requires_grad]
    flops, trained_flops = (2 * len(x) * sum(map(Tensor.numel, each)) for each in (weights, trained))
    weight_bytes, trained_bytes = (sum(weight.nbytes for weight in each) for each in (weights, trained))
    return {
        "forward": Work(read=x.nbytes + weight_bytes, written=out_bytes, flops=flops),
        "forward_backward": Work(
            read=(1 + bool(trained)) * x.nbytes + 2 * weight_bytes + out_bytes,
            written=out_bytes + x.nbytes + trained_bytes,
            flops=2 * flops + trained_flops,
        ),
    }


def linear_case(rows: int, width: int, depth: int, rank: int = 0, *, frozen: bool = False, **placement: Any) -> Case:
    x, upstream = torch.randn(rows, depth, **placement).requires_grad_(), torch.randn(rows, width, **placement)
    weights = {"weight": random_weight(width, depth, **placement).requires_grad_(not frozen)}
    if rank:
        in_fp32 = partial(random_weight, dtype=torch.float32, device=x.device)
        weights |= {"a": in_fp32(rank, depth), "b": in_fp32(width, rank)}
    return Case(inputs={"x": x, **weights}, upstream=upstream, **products_work(x, upstream.nbytes, *weights.values()))


def cublas(x: Tensor, weight: Tensor, **_: Tensor) -> Tensor:
    return functional.linear(x, weight)


def with_lora(function: Callable[..., Tensor], x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return function(x, weight, lora=Lora(a, b, LORA_SCALE))


def eager_lora(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The casts are autocast's."""
    low_rank = functional.linear(x, a.to(x.dtype))
    return functional.linear(x, weight) + functional.linear(low_rank, b.to(x.dtype)) * LORA_SCALE


linear = Suite(
    "linear",
    dims=["M", "N", "K"],
    shapes=[(16384, *weight) for weight in WEIGHTS],
    cpu_shapes=[(512, 1024, 512)],
    case=linear_case,
    reference=reference.linear,
    floor=Variant("the bare products", cublas),
    floor_runs_backward=True,
    variants=[Variant("arcweld", arcweld.linear), *pytorch_peers(cublas)],
)

linear_frozen = replace(linear, name="linear_frozen", case=partial(linear_case, frozen=True))

linear_few_rows = replace(
    linear,
    name="linear_few_rows",
    shapes=[(rows, *weight) for weight in WEIGHTS[:2] for rows in (1, 16, 64, 128, 256, 512)],
    cpu_shapes=[(1, 1024, 512), (16, 1024, 512)],
    case=lambda *shape, **placement: replace(linear_case(*shape, **placement), upstream=None, forward_backward=None),
)

linear_lora = replace(
    linear,
    name="linear_lora",
    dims=["M", "N", "K", "rank"],
    shapes=[*((16384, *weight, 16) for weight in WEIGHTS[:4]), (16384, 4096, 4096, 64), (512, 2048, 2048, 16)],
    cpu_shapes=[(512, 1024, 512, 16)],
    case=partial(linear_case, frozen=True),
    reference=partial(with_lora, reference.linear),
    variants=[Variant("arcweld", partial(with_lora, arcweld.linear)), *pytorch_peers(eager_lora)],
)
