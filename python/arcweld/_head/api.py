"""The head's public functions."""

from torch import Tensor

from arcweld._arguments import TENSOR, allows_tf32, require
from arcweld._head.full_stats import full_token_stats
from arcweld._head.keeping import keeping_arguments
from arcweld._head.operands import head_operands, sharding_arguments
from arcweld._head.ops import cross_entropy_op, token_stats_op
from arcweld._library import Args
from arcweld._softmax.reduction import reduction_arguments
from arcweld._softmax.shard import VocabShard
from arcweld._softmax.tokens import TokenStats, class_weight_argument, temperature_arguments, token_stats_from


def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = True,
    shard: VocabShard | None = None,
) -> Tensor:
    """Each token's log-probability of its target under a linear head, from logits that stay in float32.

        u = logit_scale * (hidden @ weight.T + bias)
        z = (softcap * tanh(u / softcap) if softcap else u) / temperature
        logp = z[target] - logsumexp(z)

    Args:
        hidden: `[..., H]`, in bfloat16, float16 or float32.
        weight: `[V, H]`, in the same dtype. Autocast casts both.
        target: `[...]`, int32 or int64. A value outside `[0, V)` raises `IndexError` on the CPU. On a GPU it gives
            NaN and no gradient, unless the call is under `arcweld.checked()`.
        bias: `[V]`, in any float dtype. `-inf` bans a token.
        temperature: Positive: a number, or a tensor that gets no gradient. That has one element, or has the rank of
            `target` and broadcasts to it: `[B, 1]` gives one for each sequence.
        logit_scale: Positive.
        softcap: Positive, or None for no cap.
        ignore_index: A token with this target gives 0, adds nothing to any gradient, and costs no product work.
        recompute: True keeps no logits, and computes them again in backward. None takes the fewest products whose
            memory stops growing with N * V. False keeps all the logits of 16-bit inputs on a GPU. The results of
            forward are the same.
        shard: Says that `weight` and `bias` are this rank's rows of a vocabulary that several ranks share.

    Returns:
        `[...]`, float32. Differentiable in `hidden`, `weight` and `bias`.
    """
    op = "linear_logp"
    logp: Tensor = token_stats_op(
        **_head_arguments(op, hidden, weight, target, bias, recompute, shard, "token"),
        **temperature_arguments(op, temperature, target),
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        op=op,
        wants_lse=False,
        wants_entropy=False,
        wants_argmax=False,
    )["logp"]
    return logp


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = True,
    shard: VocabShard | None = None,
    entropy: bool = True,
    argmax: bool = False,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    top_k: int = 0,
    mean_logit: bool = False,
    collision: bool = False,
) -> TokenStats:
    """`linear_logp`, with each token's log-sum-exp, and more statistics as asked.

    The log-probabilities, `lse` and `entropy` are differentiable. No result's bits depend on which others are asked
    for, and without a support `logp` has those that `linear_logp` gives.

    Args:
        ids: `[..., K]`, int32 or int64: the tokens whose log-probabilities are `ids_logp`. -1 is padding, and gives 0.
            They may repeat, or equal the target. Any other value outside `[0, V)` acts as a bad target does.
        support: `[..., K]`, likewise: the set that `logp`, `lse` and `ids_logp` are normalised over. A token outside it
            gets -inf and no gradient. All other results stay the whole vocabulary's. Without them no dense product
            runs, and none runs in backward unless one of them gets a gradient.
        top_k: Up to 256 and V: how many of the likeliest tokens to give in `top_ids` and `top_logp`.
        mean_logit: Whether to give the mean of z.
        collision: Whether to give `log sum p^2`.
    """
    op = "linear_token_stats"
    args = {
        **_head_arguments(op, hidden, weight, target, bias, recompute, shard, "several"),
        **temperature_arguments(op, temperature, target),
        "logit_scale": logit_scale,
        "softcap": softcap,
        "ignore_index": ignore_index,
        "op": op,
        "wants_lse": True,
        "wants_entropy": entropy,
        "wants_argmax": argmax,
    }
    if (
        ids is None
        and support is None
        and type(top_k) is int
        and top_k == 0
        and mean_logit is False
        and collision is False
    ):
        return token_stats_from(token_stats_op(**args))
    more = {
        "ids": ids,
        "support": support,
        "top_k": top_k,
        "wants_mean_logit": mean_logit,
        "wants_collision": collision,
    }
    return token_stats_from(full_token_stats(args | more, recompute))


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = None,
    max_kept_tokens: int | None = None,
    shard: VocabShard | None = None,
) -> Tensor:
    """The cross-entropy of a linear head, in float32. The arguments that aren't listed are `linear_logp`'s.

    Args:
        reduction: "none", "sum" or "mean". The mean of no tokens is a differentiable 0.
        divisor: What "mean" divides the sum by: a number, or a tensor of one element on the same device. By default it
            is the number of tokens that aren't ignored.
        label_smoothing: In `[0, 1]`. It spreads over the tokens that aren't banned.
        z_loss: Adds this times the square of each token's log-sum-exp.
        class_weight: `[V]`, as in `cross_entropy`.
        max_kept_tokens: The most tokens whose logits are held at once, if that is fewer than `recompute` would hold.
    """
    op = "linear_cross_entropy"
    upstream = "token" if reduction == "none" else "scalar"
    loss: Tensor = cross_entropy_op(
        **_head_arguments(op, hidden, weight, target, bias, recompute, shard, upstream, max_kept_tokens),
        **temperature_arguments(op, 1.0, target),
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weight=class_weight_argument(op, class_weight),
        **reduction_arguments(op, reduction, divisor),
    )["loss"]
    return loss


def _head_arguments(
    op: str,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    recompute: bool | None,
    shard: VocabShard | None,
    upstream: str,
    max_kept_tokens: int | None = None,
) -> Args:
    require(op, TENSOR, target=target)
    head = head_operands(op, hidden, weight, bias, shard)
    sharding, vocab = sharding_arguments(op, head["weight"], shard)
    keeping = keeping_arguments(op, recompute, **head, vocab=vocab, upstream=upstream, max_kept_tokens=max_kept_tokens)
    return {**head, "target": target, "allow_tf32": allows_tf32(), **sharding, **keeping}
