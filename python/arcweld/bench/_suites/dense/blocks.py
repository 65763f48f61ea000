"""The fused parts of a decoder layer, as Qwen3 has them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import Norm, reference
from arcweld.bench import Case, Suite, Variant
from arcweld.bench._peers import gpu_peer, liger_peer, pytorch_peers
from arcweld.bench._suites.dense.products import products_work
from arcweld.bench._suites.layer.norm import RMS_EPS, eager_rms_norm, liger_rms_norm
from arcweld.bench._suites.layer.rotary import eager_rotary, make_tables
from arcweld.bench._suites.moe.experts import random_weight


def norm_weight(width: int, **placement: Any) -> Tensor:
    return torch.rand(width, **placement).add_(0.5).requires_grad_()


def mlp_case(tokens: int, width: int, inner: int, **placement: Any) -> Case:
    x = torch.randn(tokens, width, **placement).requires_grad_()
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    weights = {name: random_weight(*shape, **placement) for name, shape in shapes.items()}
    inputs = {"x": x, "norm": norm_weight(width, **placement), **weights}
    return Case(inputs=inputs, upstream=torch.randn_like(x), **products_work(x, x.nbytes, *weights.values()))


def block_mlp(function: Callable[..., Tensor], x: Tensor, norm: Tensor, **weights: Tensor) -> Tensor:
    return function(x, **weights, norm=Norm(norm, RMS_EPS), residual=x)


def eager_mlp(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = eager_rms_norm(x, norm)
    return x + functional.linear(functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up), down)


def liger_mlp(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """What Liger's patches of a model run: cuBLAS, with its norm and its SwiGLU between the products."""
    from liger_kernel.transformers import functional as liger

    normed = liger_rms_norm(x, norm, in_place=True)
    return x + functional.linear(
        liger.liger_swiglu(functional.linear(normed, gate), functional.linear(normed, up)), down
    )


def liger_fused_mlp(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Any:
    from liger_kernel.ops import LigerMLPFunction

    normed = liger_rms_norm(x, norm, in_place=True)
    return x + LigerMLPFunction.apply(normed.unsqueeze(0), gate, up, down).squeeze(0)


@torch.no_grad()
def bare_products(pairs: list[tuple[Tensor, Tensor]], **_: Any) -> list[Tensor]:
    return [functional.linear(x, weight) for x, weight in pairs]


@torch.no_grad()
def bare_backward(outputs: list[Tensor], _upstream: Any, pairs: list[tuple[Tensor, Tensor]], **_: Any) -> None:
    """Each output stands for its own gradient."""
    for gradient, (x, weight) in zip(outputs, pairs, strict=True):
        torch.mm(gradient, weight)
        torch.mm(gradient.T, x)


def mlp_operands(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, **_: Tensor) -> dict[str, Any]:
    return {"pairs": [(x, torch.cat([gate, up])), (x.new_empty(len(x), len(up)).normal_(), down)]}


products_floor = partial(Variant, "the bare products", bare_products, backward=bare_backward)

mlp = Suite(
    "mlp",
    dims=["T", "H", "F"],
    shapes=[(16384, 2048, 6144), (16384, 4096, 12288), (512, 2048, 6144)],
    cpu_shapes=[(512, 256, 768)],
    case=mlp_case,
    reference=partial(block_mlp, reference.mlp),
    floor=products_floor(prepare=mlp_operands),
    floor_runs_backward=True,
    variants=[
        Variant("arcweld", partial(block_mlp, arcweld.mlp)),
        *pytorch_peers(eager_mlp),
        liger_peer("liger", liger_mlp),
        gpu_peer("liger-tuned", liger_fused_mlp, requires="liger_kernel.ops:LigerMLPFunction"),
    ],
)


def attention_case(tokens: int, width: int, heads: int, kv_heads: int, size: int, **placement: Any) -> Case:
    x, counts = torch.randn(tokens, width, **placement).requires_grad_(), {"q": heads, "k": kv_heads, "v": kv_heads}
    weights = {name: random_weight(count * size, width, **placement) for name, count in counts.items()}
    widths = {"norm": width, "q_norm": size, "k_norm": size}
    norms = {name: norm_weight(each, **placement) for name, each in widths.items()}
    cos, sin = make_tables(tokens, size, **placement)
    upstream = [torch.randn(tokens, count, size, **placement) for count in counts.values()]
    work = products_work(x, sum(each.nbytes for each in upstream), *weights.values())
    return Case(inputs={"x": x, **weights, **norms, "cos": cos, "sin": sin}, upstream=upstream, **work)


def block_inputs(function: Callable[..., Any], norm: Tensor, q_norm: Tensor, k_norm: Tensor, **tensors: Tensor) -> Any:
    norms = {"norm": Norm(norm, RMS_EPS), "q_norm": Norm(q_norm, RMS_EPS), "k_norm": Norm(k_norm, RMS_EPS)}
    return function(**tensors, **norms, head_dim=len(q_norm))


def eager_inputs(
    x: Tensor, q: Tensor, k: Tensor, v: Tensor, norm: Tensor, q_norm: Tensor, k_norm: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    normed = eager_rms_norm(x, norm)
    queries, keys, values = (functional.linear(normed, weight).view(len(x), -1, len(q_norm)) for weight in (q, k, v))
    queries, keys = eager_rms_norm(queries, q_norm), eager_rms_norm(keys, k_norm)
    return eager_rotary(queries, cos, sin), eager_rotary(keys, cos, sin), values


attention_inputs = Suite(
    "attention_inputs",
    dims=["T", "H", "heads", "kv_heads", "D"],
    shapes=[(16384, 2048, 16, 8, 128), (16384, 4096, 32, 8, 128), (512, 2048, 16, 8, 128)],
    cpu_shapes=[(512, 256, 4, 2, 64)],
    case=attention_case,
    reference=partial(block_inputs, reference.attention_inputs),
    outputs=["queries", "keys", "values"],
    floor=products_floor(prepare=lambda x, q, k, v, **_: {"pairs": [(x, torch.cat([q, k, v]))]}),
    floor_runs_backward=True,
    variants=[Variant("arcweld", partial(block_inputs, arcweld.attention_inputs)), *pytorch_peers(eager_inputs)],
)
