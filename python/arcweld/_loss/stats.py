"""Each token's statistics, from its logits."""

from functools import partial

from torch import Tensor

from arcweld._arguments import TENSOR, require
from arcweld._library import Op
from arcweld._loss.launch import define_logit_op, logits_arguments, run_forward
from arcweld._softmax.shard import VocabShard
from arcweld._softmax.tokens import (
    LOGIT_SCHEMA,
    STATS_SCHEMA,
    STATS_UPSTREAM_SCHEMA,
    TokenStats,
    stats_allocators,
    temperature_arguments,
    token_stats_from,
)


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
        temperature: Positive: a number, or a tensor that gets no gradient. That has one element, or has the rank of
            `target` and broadcasts to it: `[B, 1]` gives one for each sequence.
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
    require(op, TENSOR, target=target)
    results = _forward(
        **logits_arguments(op, logits, shard),
        target=target,
        **temperature_arguments(op, temperature, target),
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        wants_entropy=entropy,
        wants_argmax=argmax,
    )
    return token_stats_from(results)


_forward = define_logit_op(
    "token_stats",
    f"Tensor target, {LOGIT_SCHEMA}, bool wants_entropy, bool wants_argmax",
    STATS_SCHEMA,
    stats_allocators("logits"),
    run=partial(run_forward, "token_stats"),
    backward=Op(f"token_stats_backward(Tensor logits, Tensor saved, {STATS_UPSTREAM_SCHEMA}) -> Tensor grad_logits"),
)
