"""The head's public functions."""

import torch
from torch import Tensor

from arcweld._arguments import (
    BOOL,
    INTEGER,
    NUMBER,
    OPTIONAL_NUMBER,
    OPTIONAL_TENSOR,
    TENSOR,
    autocast_operand,
    needs_gradient,
    require,
)
from arcweld._head.calls import Problem
from arcweld._head.ops import cross_entropy_op, token_stats_op
from arcweld._softmax.reduction import reduction_arguments
from arcweld._softmax.shard import VocabShard, local_tensor, shard_arguments
from arcweld._softmax.tokens import TokenStats, split_temperature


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
    recompute: bool = True,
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
        temperature: Positive: a number, or a tensor that broadcasts to `target` and gets no gradient.
        logit_scale: Positive.
        softcap: Positive, or None for no cap.
        ignore_index: A token with this target gives 0, adds nothing to any gradient, and costs no product work.
        recompute: If False, 16-bit inputs on a GPU keep an `[N, V]` 16-bit buffer for backward, which then needs two
            products instead of three. The results of forward are the same.
        shard: Says that `weight` and `bias` are this rank's rows of a vocabulary that several ranks share.

    Returns:
        `[...]`, float32. Differentiable in `hidden`, `weight` and `bias`.
    """
    op = "linear_logp"
    problem = _problem(
        op, hidden, weight, target, bias, temperature, logit_scale, softcap, ignore_index, recompute, shard
    )
    logp: Tensor = token_stats_op(*problem, op, False, False, False)[0]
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
    recompute: bool = True,
    shard: VocabShard | None = None,
    entropy: bool = True,
    argmax: bool = False,
) -> TokenStats:
    """`linear_logp`, with each token's log-sum-exp, and as asked its entropy and its likeliest token.

    The three float results are differentiable, and `logp` has the bits that `linear_logp` gives.
    """
    op = "linear_token_stats"
    require(op, BOOL, entropy=entropy, argmax=argmax)
    problem = _problem(
        op, hidden, weight, target, bias, temperature, logit_scale, softcap, ignore_index, recompute, shard
    )
    results = token_stats_op(*problem, op, True, entropy, argmax)
    return TokenStats(logp=results[0], lse=results[1], entropy=results[2], argmax=results[3])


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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool = True,
    shard: VocabShard | None = None,
) -> Tensor:
    """The cross-entropy of a linear head, in float32. The arguments that aren't listed are `linear_logp`'s.

    Args:
        reduction: "none", "sum" or "mean". The mean of no tokens is a differentiable 0.
        divisor: What "mean" divides the sum by: a number, or a tensor of one element on the same device. By default it
            is the number of tokens that aren't ignored.
        label_smoothing: In `[0, 1]`. It spreads over the tokens that aren't banned.
        z_loss: Adds this times the square of each token's log-sum-exp.
    """
    op = "linear_cross_entropy"
    require(op, NUMBER, label_smoothing=label_smoothing, z_loss=z_loss)
    problem = _problem(op, hidden, weight, target, bias, 1.0, logit_scale, softcap, ignore_index, recompute, shard)
    loss: Tensor = cross_entropy_op(*problem, label_smoothing, z_loss, *reduction_arguments(op, reduction, divisor))[0]
    return loss


def _problem(
    op: str,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    recompute: bool,
    shard: VocabShard | None,
) -> Problem:
    require(op, TENSOR, hidden=hidden, weight=weight, target=target)
    require(op, OPTIONAL_TENSOR, bias=bias)
    require(op, NUMBER, logit_scale=logit_scale)
    require(op, OPTIONAL_NUMBER, softcap=softcap)
    require(op, INTEGER, ignore_index=ignore_index)
    require(op, BOOL, recompute=recompute)
    shared_temperature, temperatures = split_temperature(op, temperature, target)
    hidden, weight = autocast_operand(hidden), autocast_operand(local_tensor(op, "weight", weight, shard))
    if bias is not None:
        bias = local_tensor(op, "bias", bias, shard)
        bias = bias.float() if bias.dtype == torch.float64 else bias
    group, vocab_start, vocab_size = shard_arguments(op, shard, "weight", weight, 0)
    is_training = needs_gradient(hidden, weight, bias)
    return Problem(
        hidden, weight, target, bias, temperatures, shared_temperature, logit_scale, softcap, ignore_index,
        vocab_start, vocab_size, group,
        sums_hidden_grad=shard is not None and shard.reduce_hidden_grad,
        keeps=not recompute and is_training and hidden.is_cuda and hidden.element_size() == 2,
    )  # fmt: skip
