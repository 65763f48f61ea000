"""Each token's statistics, from its logits."""

from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import BOOL, INTEGER, NUMBER, OPTIONAL_NUMBER, TENSOR, require
from arcweld._loss.launch import define_logit_op, last_arguments, token_stats_backward
from arcweld._softmax.shard import VocabShard, local_tensor
from arcweld._softmax.tokens import TokenStats, split_temperature


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = True,
    argmax: bool = False,
    shard: VocabShard | None = None,
) -> TokenStats:
    """Each token's log-probability of its target, log-sum-exp, entropy and likeliest token, in one read of the logits.

        u = logit_scale * logits
        z = (softcap * tanh(u / softcap) if softcap else u) / temperature

    Args:
        logits: `[..., V]`, in bfloat16, float16 or float32. `-inf` bans a token.
        target: `[...]`, int32 or int64. A value outside the vocabulary raises `IndexError` on the CPU. On a GPU it
            gives NaN and no gradient, unless the call is under `arcweld.checked()`.
        temperature: Positive: a number, or a tensor that broadcasts to `target` and gets no gradient.
        logit_scale: Positive.
        softcap: Positive, or None for no cap.
        ignore_index: A token with this target gives 0 and no gradient, and its logits aren't read.
        entropy: Whether to compute the entropy.
        argmax: Whether to find the likeliest token.
        shard: Says that the logits are this rank's part of the vocabulary. Every rank gets the full results.

    Returns:
        `logp`, `lse` and `entropy` are differentiable in `logits`.
    """
    op = "token_stats"
    require(op, TENSOR, logits=logits, target=target)
    require(op, NUMBER, logit_scale=logit_scale)
    require(op, OPTIONAL_NUMBER, softcap=softcap)
    require(op, INTEGER, ignore_index=ignore_index)
    require(op, BOOL, entropy=entropy, argmax=argmax)
    logits = local_tensor(op, "logits", logits, shard, -1)
    shared, own = split_temperature(op, temperature, target)
    logp, lse, entropies, likeliest, _ = _forward(
        logits,
        target,
        own,
        ignore_index,
        shared,
        logit_scale,
        softcap,
        entropy,
        argmax,
        *last_arguments(op, logits, shard),
    )
    return TokenStats(logp=logp, lse=lse, entropy=entropies, argmax=likeliest)


def _allocate(arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    def per_token(is_wanted: bool = True, dtype: torch.dtype = torch.float32) -> Tensor | None:
        logits: Tensor = arguments["logits"]
        return logits.new_empty(logits.shape[:-1], dtype=dtype) if is_wanted else None

    return (
        per_token(),
        per_token(),
        per_token(arguments["with_entropy"]),
        per_token(arguments["with_argmax"], torch.int64),
    )


_forward = define_logit_op(
    "token_stats",
    "Tensor target, Tensor? temperatures, int ignore_index, float temperature, float logit_scale, float? softcap, "
    "bool with_entropy, bool with_argmax",
    "Tensor logp, Tensor lse, Tensor? entropy, Tensor? argmax",
    allocate=_allocate,
    differentiate=lambda logits, _teacher, saved, *upstream: token_stats_backward(logits, saved, *upstream),
    differentiable=3,
    flags=2,
)
