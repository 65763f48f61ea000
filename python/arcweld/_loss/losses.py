"""Cross-entropy, z-loss, distillation and GRPO, from logits."""

from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import INTEGER, NUMBER, OPTIONAL_NUMBER, STRING, TENSOR, require
from arcweld._loss.launch import define_logit_op, last_arguments, loss_backward
from arcweld._loss.policy import POLICY_SCHEMA, PolicyLoss, policy_arguments
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss, mask_argument, reduction_arguments
from arcweld._softmax.shard import VocabShard, local_tensor
from arcweld._softmax.tokens import split_temperature


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    shard: VocabShard | None = None,
) -> Tensor:
    """PyTorch's cross-entropy over the last dimension, plus `z_loss * lse**2`, in float32.

    If the loss is reduced and unsharded, and its own gradient is 1, forward and backward together read the logits once.

    Args:
        logits: `[..., V]`, in bfloat16, float16 or float32. `-inf` bans a token.
        target: `[...]`, int32 or int64. A value outside the vocabulary raises `IndexError` on the CPU. On a GPU it
            gives NaN and no gradient, unless the call is under `arcweld.checked()`.
        reduction: "none", "sum" or "mean". The mean of no rows is 0.
        divisor: What "mean" divides the sum by: a number, or a scalar on the device. By default, the unmasked rows.
        label_smoothing: In [0, 1]. It spreads over the tokens that aren't banned.
        z_loss: The weight of the squared log-sum-exp.
        logit_scale: Positive. It multiplies the logits.
        softcap: Positive, to take `softcap * tanh(logits / softcap)` after that scale, or None.
        ignore_index: A token with this target gives 0 and no gradient, and its logits aren't read.
        shard: Says that the logits are this rank's part of the vocabulary. Every rank gets the full loss.
    """
    op = "cross_entropy"
    require(op, TENSOR, logits=logits, target=target)
    require(op, NUMBER, label_smoothing=label_smoothing, z_loss=z_loss, logit_scale=logit_scale)
    require(op, OPTIONAL_NUMBER, softcap=softcap)
    require(op, INTEGER, ignore_index=ignore_index)
    logits = local_tensor(op, "logits", logits, shard, -1)
    options = (ignore_index, logit_scale, softcap, label_smoothing, z_loss)
    reduce = reduction_arguments(op, reduction, divisor)
    loss: Tensor = _cross_entropy(logits, target, *options, *reduce, *last_arguments(op, logits, shard))[0]
    return loss


def z_loss(
    logits: Tensor,
    *,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    shard: VocabShard | None = None,
) -> Tensor:
    """`logsumexp(logit_scale * logits)**2`, in float32.

    Args:
        logits: `[..., V]`, in bfloat16, float16 or float32.
        mask: `[...]`, in any dtype. A row where it is 0 gives 0 and no gradient, and isn't read.
        logit_scale: Positive.
        reduction: As in `cross_entropy`.
        divisor: As in `cross_entropy`.
        shard: As in `cross_entropy`.
    """
    op = "z_loss"
    require(op, TENSOR, logits=logits)
    require(op, NUMBER, logit_scale=logit_scale)
    logits = local_tensor(op, "logits", logits, shard, -1)
    reduce = reduction_arguments(op, reduction, divisor)
    loss: Tensor = _z_loss(logits, mask_argument(op, mask), logit_scale, *reduce, *last_arguments(op, logits, shard))[0]
    return loss


def distill_loss(
    logits: Tensor,
    teacher: Tensor,
    *,
    kind: str = "forward_kl",
    teacher_format: str = "logits",
    mask: Tensor | None = None,
    temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    logit_scale: float = 1.0,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    shard: VocabShard | None = None,
) -> Tensor:
    """How far `p = softmax(logit_scale * logits / temperature)` is from a teacher's `q`, in float32.

    There is no factor of the temperature's square, and `0 * log(0)` is 0.

    Args:
        logits: `[..., V]`, in bfloat16, float16 or float32.
        teacher: Of the same shape, in any of those dtypes. It gets no gradient.
        kind: "cross_entropy" for `-sum(q * log(p))`, "forward_kl" for `sum(q * log(q / p))`, or "reverse_kl" for
            `sum(p * log(p / q))`.
        teacher_format: "logits" for `q = softmax(logit_scale * teacher / teacher_temperature)`, or "probabilities" for
            the teacher as given.
        mask: `[...]`, in any dtype. A row where it is 0 gives 0 and no gradient, and isn't read.
        temperature: Positive.
        teacher_temperature: Positive.
        logit_scale: Positive.
        reduction: As in `cross_entropy`.
        divisor: As in `cross_entropy`.
        shard: As in `cross_entropy`. The teacher is split in the same way.
    """
    op = "distill_loss"
    require(op, TENSOR, logits=logits, teacher=teacher)
    require(op, STRING, kind=kind, teacher_format=teacher_format)
    require(op, NUMBER, temperature=temperature, teacher_temperature=teacher_temperature, logit_scale=logit_scale)
    logits = local_tensor(op, "logits", logits, shard, -1)
    teacher = local_tensor(op, "teacher", teacher.detach(), shard, -1)
    options = (mask_argument(op, mask), kind, teacher_format, temperature, teacher_temperature, logit_scale)
    reduce = reduction_arguments(op, reduction, divisor)
    loss: Tensor = _distill_loss(logits, teacher, *options, *reduce, *last_arguments(op, logits, shard))[0]
    return loss


def grpo_loss(
    logits: Tensor,
    target: Tensor,
    advantages: Tensor,
    old_logp: Tensor,
    *,
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    weights: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    shard: VocabShard | None = None,
) -> PolicyLoss:
    """`policy_loss` at the token level, on the log-probs that `token_stats` would give, in one pass.

    Args:
        logits: `[..., V]`, in bfloat16, float16 or float32. Nothing else gets a gradient.
        target: `[...]`, as in `cross_entropy`.
        advantages: Of the tokens' rank, and broadcasts to them: `[B, 1]` gives one for each sequence.
        old_logp: `[...]`: the log-probs under the policy that drew the samples.
        eps_low: The ratio is clipped below `1 - eps_low`.
        eps_high: The ratio is clipped above `1 + eps_high`.
        ref_logp: `[...]`: the log-probs under the reference policy.
        kl_coef: The weight of `exp(d) - d - 1`, with `d = ref_logp - logp`.
        weights: Multiplies the clipped term. It broadcasts as `advantages` does.
        temperature: As in `token_stats`.
        logit_scale: Positive.
        ignore_index: A token with this target gives 0 in the loss, the metrics and the gradient.
        reduction: As in `cross_entropy`.
        divisor: As in `cross_entropy`.
        shard: As in `cross_entropy`.
    """
    op = "grpo_loss"
    require(op, TENSOR, logits=logits, target=target)
    require(op, NUMBER, logit_scale=logit_scale)
    require(op, INTEGER, ignore_index=ignore_index)
    logits = local_tensor(op, "logits", logits, shard, -1)
    if logits.ndim == 0:
        raise ValueError(f"{op}: logits must have shape [..., V], but has shape []")
    shared, own = split_temperature(op, temperature, target)
    tokens = (target, own, ignore_index, shared, logit_scale)
    policy = policy_arguments(
        op, logits.shape[:-1], old_logp, advantages, ref_logp, weights, eps_low, eps_high, kl_coef
    )
    reduce = reduction_arguments(op, reduction, divisor)
    loss, logp, clip_fraction, kl, _ = _grpo_loss(logits, *tokens, *policy, *reduce, *last_arguments(op, logits, shard))
    return PolicyLoss(loss=loss, logp=logp, clip_fraction=clip_fraction, kl=kl)


def _allocate_loss(arguments: dict[str, Any]) -> tuple[Tensor]:
    logits = arguments["logits"]
    return (allocate_loss(logits, logits.shape[:-1], arguments["reduction"]),)


def _allocate_policy_loss(arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    logits = arguments["logits"]
    logp = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    kl = None if arguments["ref_logp"] is None else logp.new_empty(())
    return *_allocate_loss(arguments), logp, logp.new_empty(()), kl


def _define_loss(name: str, parameters: str, results: str = "Tensor loss", allocate: Any = _allocate_loss) -> Any:
    schema = f"{parameters}, {REDUCTION_SCHEMA}"
    return define_logit_op(name, schema, results, allocate=allocate, differentiate=loss_backward)


_cross_entropy = _define_loss(
    "cross_entropy",
    "Tensor target, int ignore_index, float logit_scale, float? softcap, float label_smoothing, float z_loss",
)
_z_loss = _define_loss("z_loss", "Tensor? mask, float logit_scale")
_distill_loss = _define_loss(
    "distill_loss",
    "Tensor teacher, Tensor? mask, str kind, str teacher_format, float temperature, float teacher_temperature, "
    "float logit_scale",
)
_grpo_loss = _define_loss(
    "grpo_loss",
    f"Tensor target, Tensor? temperatures, int ignore_index, float temperature, float logit_scale, {POLICY_SCHEMA}",
    "Tensor loss, Tensor logp, Tensor clip_fraction, Tensor? kl",
    _allocate_policy_loss,
)
