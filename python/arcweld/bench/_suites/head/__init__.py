"""Log-probs, entropies and the loss, from hidden states and the LM head."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._chunks import chunked_if_float64
from arcweld.bench._suites.head.peers import ENTROPY_PEERS, LOGP_PEERS, LOSS_PEERS, PYTORCH_LOGP

# Unscaled weights would make the softmax one-hot, which flatters a backward pass.
LOGIT_DEVIATION = 3
IGNORED = -100
# Those of a whole step, whose logits are too many to keep.
STEP_SHAPES = [(16384, 2048, 151936), (16384, 4096, 151936)]


def make_case(
    tokens: int,
    width: int,
    vocab: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
    frozen: bool = False,
    live: int = 1,
) -> Case:
    """One token in every `live`, at random, has a target."""
    hidden = torch.randn(tokens, width, device=device).to(dtype)
    weight = torch.randn(vocab, width, device=device).mul_(LOGIT_DEVIATION / width**0.5).to(dtype)
    target = torch.randint(vocab, (tokens,), device=device)
    upstream = torch.randn(tokens, device=device)
    live_tokens = -(-tokens // live)
    target[torch.randperm(tokens, device=device)[live_tokens:]] = IGNORED

    read, per_token = hidden[:live_tokens].nbytes + weight.nbytes + target.nbytes, upstream.nbytes
    product = 2 * live_tokens * width * vocab
    gradients, products = (hidden.nbytes, 2) if frozen else (hidden.nbytes + weight.nbytes, 3)
    return Case(
        inputs={"hidden": hidden.requires_grad_(), "weight": weight.requires_grad_(not frozen), "target": target},
        upstream=upstream,
        forward=Work(read=read, written=per_token, flops=product),
        forward_backward=Work(read=read + per_token, written=gradients + per_token, flops=products * product),
        max_abs_error={"logp": 2e-4},
    )


def entropy_case(*shape: Any, **placement: Any) -> Case:
    case = make_case(*shape, **placement)
    upstream = [torch.randn(shape[0], device=placement["device"]) for _ in range(2)]
    return replace(case, upstream=upstream, max_abs_error={"logp": 2e-4, "entropy": 2e-4})


def forward_case(*shape: Any, **placement: Any) -> Case:
    return replace(make_case(*shape, **placement), upstream=None, forward_backward=None)


def loss_case(*shape: Any, **placement: Any) -> Case:
    upstream = torch.ones((), device=placement["device"])
    return replace(make_case(*shape, **placement), upstream=upstream, max_abs_error={"loss": 2e-4})


def reference_logp(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return chunked_if_float64(partial(reference.linear_logp, weight=weight), len(weight), hidden=hidden, target=target)


def reference_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    def side_by_side(hidden: Tensor, target: Tensor) -> Tensor:
        stats = reference.linear_token_stats(hidden, weight, target)
        assert stats.entropy is not None
        return torch.stack([stats.logp, stats.entropy], -1)

    return chunked_if_float64(side_by_side, len(weight), hidden=hidden, target=target).unbind(-1)


def arcweld_entropy(hidden: Tensor, weight: Tensor, target: Tensor, recompute: bool = True) -> tuple[Any, ...]:
    stats = arcweld.linear_token_stats(hidden, weight, target, recompute=recompute)
    return stats.logp, stats.entropy


def ours(forward: Callable[..., Any]) -> list[Variant]:
    return [Variant("arcweld", forward), Variant("arcweld-keep", partial(forward, recompute=False))]


def pad_vocabulary(hidden: Tensor, weight: Tensor, target: Tensor) -> dict[str, Tensor]:
    """An odd row stride in the logits would slow cuBLAS several times over, and make the floor easy to beat."""
    rows = torch.arange(-(-len(weight) // 64) * 64, device=weight.device) % len(weight)
    return {"weight": weight[rows], "logits": hidden.new_empty(len(hidden), len(rows))}


def bare_product(hidden: Tensor, weight: Tensor, target: Tensor, logits: Tensor) -> Tensor:
    return torch.mm(hidden, weight.T, out=logits)


def ignore_none(hidden: Tensor, weight: Tensor, target: Tensor) -> dict[str, Tensor]:
    return {"target": target % len(weight)}


linear_logp = Suite(
    "linear_logp",
    dims=["N", "H", "V"],
    shapes=[(4096, 2048, 32768), (4096, 2048, 50257), (4096, 2048, 131072), (8192, 4096, 151936)],
    cpu_shapes=[(512, 256, 8192), (512, 256, 16411), (1024, 512, 16384)],
    case=make_case,
    reference=reference_logp,
    outputs=["logp"],
    floor=Variant("one bare product (G)", bare_product, prepare=pad_vocabulary),
    variants=[*ours(arcweld.linear_logp), *LOGP_PEERS],
)

linear_logp_frozen = replace(
    linear_logp,
    name="linear_logp_frozen",
    shapes=[*linear_logp.shapes, *STEP_SHAPES],
    case=partial(make_case, frozen=True),
    variants=[
        *ours(arcweld.linear_logp),
        Variant("arcweld-fewest", partial(arcweld.linear_logp, recompute=None)),
        *PYTORCH_LOGP,
    ],
)

linear_logp_half_ignored = replace(
    linear_logp,
    name="linear_logp_half_ignored",
    case=partial(make_case, live=2),
    floor=Variant("arcweld with none ignored", arcweld.linear_logp, prepare=ignore_none),
    floor_runs_backward=True,
    variants=[Variant("arcweld", arcweld.linear_logp)],
)

# These are bound by memory, so the default floor reads the weight.
linear_logp_few_tokens = replace(
    linear_logp,
    name="linear_logp_few_tokens",
    shapes=[(tokens, width, vocab) for _, width, vocab in linear_logp.shapes for tokens in (1, 64)],
    cpu_shapes=[(1, 256, 8192), (16, 512, 16384)],
    case=forward_case,
    floor=None,
    variants=[Variant("arcweld", arcweld.linear_logp), *PYTORCH_LOGP],
)

linear_token_stats = replace(
    linear_logp,
    name="linear_token_stats",
    case=entropy_case,
    reference=reference_entropy,
    outputs=["logp", "entropy"],
    variants=[*ours(arcweld_entropy), *ENTROPY_PEERS],
)

linear_cross_entropy = replace(
    linear_logp,
    name="linear_cross_entropy",
    shapes=[*linear_logp.shapes, *STEP_SHAPES],
    case=loss_case,
    reference=lambda **inputs: -reference_logp(**inputs).mean(),
    outputs=["loss"],
    variants=[
        *ours(arcweld.linear_cross_entropy),
        Variant("arcweld-recompute", partial(arcweld.linear_cross_entropy, recompute=True)),
        *LOSS_PEERS,
    ],
)

linear_cross_entropy_frozen = replace(
    linear_cross_entropy, name="linear_cross_entropy_frozen", case=partial(loss_case, frozen=True)
)
