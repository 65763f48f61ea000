"""Cross-entropy, z-loss, distillation and GRPO, from logits."""

from torch import Tensor

from arcweld._arguments import TENSOR, require
from arcweld._loss.launch import define_loss, logits_arguments
from arcweld._loss.policy import (
    METRIC_ALLOCATORS,
    METRICS_SCHEMA,
    POLICY_SCHEMA,
    PolicyLoss,
    policy_loss_from,
    sample_arguments,
)
from arcweld._softmax.reduction import mask_argument, reduction_arguments
from arcweld._softmax.shard import VocabShard, local_tensor
from arcweld._softmax.tokens import LOGIT_SCHEMA, class_weight_argument, per_token, temperature_arguments


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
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
        class_weight: PyTorch's `weight`: `[V]`, or under a shard the whole vocabulary's. It gets no gradient. The
            target's also weighs `z_loss`, and by default "mean" divides by the sum of the targets' weights.
        logit_scale: Positive. It multiplies the logits.
        softcap: Positive, to take `softcap * tanh(logits / softcap)` after that scale, or None.
        ignore_index: A token with this target gives 0 and no gradient, and its logits aren't read.
        shard: Says that the logits are this rank's part of the vocabulary. Every rank gets the full loss.
    """
    op = "cross_entropy"
    loss: Tensor = _cross_entropy(
        **logits_arguments(op, logits, shard),
        target=target,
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
    loss: Tensor = _z_loss(
        **logits_arguments(op, logits, shard),
        mask=mask_argument(op, mask),
        logit_scale=logit_scale,
        **reduction_arguments(op, reduction, divisor),
    )["loss"]
    return loss


def distill_loss(
    logits: Tensor,
    teacher: Tensor,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    teacher_format: str = "logits",
    mask: Tensor | None = None,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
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
        kind: "cross_entropy" for `-sum(q * log(p))`, "forward_kl" for `sum(q * log(q / p))`, "reverse_kl" for
            `sum(p * log(p / q))`, or "jsd" for `beta * KL(q, m) + (1 - beta) * KL(p, m)`.
        beta: In (0, 1): the teacher's share of the mixture `m = (1 - beta) * p + beta * q`. Only "jsd" reads it.
        teacher_format: "logits" for `q = softmax(logit_scale * teacher / teacher_temperature)`, or "probabilities" for
            the teacher as given.
        mask: `[...]`, in any dtype. A row where it is 0 gives 0 and no gradient, and isn't read.
        temperature: Positive.
        teacher_temperature: Positive. A teacher's logits need it unless `temperature` is 1, and then it defaults to 1.
        logit_scale: Positive.
        reduction: As in `cross_entropy`.
        divisor: As in `cross_entropy`.
        shard: As in `cross_entropy`. The teacher is split in the same way.
    """
    op = "distill_loss"
    require(op, TENSOR, teacher=teacher)
    loss: Tensor = _distill_loss(
        **logits_arguments(op, logits, shard),
        teacher=local_tensor(op, "teacher", teacher.detach(), shard, -1),
        mask=mask_argument(op, mask),
        kind=kind,
        beta=beta,
        teacher_format=teacher_format,
        temperature=temperature,
        teacher_temperature=teacher_temperature,
        logit_scale=logit_scale,
        **reduction_arguments(op, reduction, divisor),
    )["loss"]
    return loss


def grpo_loss(
    logits: Tensor,
    target: Tensor,
    advantages: Tensor,
    old_logp: Tensor,
    *,
    clip: str = "ppo",
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    dual_clip: float | None = None,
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
        clip: As in `policy_loss`.
        eps_low: The ratio is clipped below `1 - eps_low`.
        eps_high: The ratio is clipped above `1 + eps_high`.
        dual_clip: As in `policy_loss`.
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
    require(op, TENSOR, target=target)
    first = logits_arguments(op, logits, shard)
    if logits.ndim == 0:
        raise ValueError(f"{op}: logits must have shape [..., V], but has shape []")
    results = _grpo_loss(
        **first,
        target=target,
        **temperature_arguments(op, temperature, target),
        logit_scale=logit_scale,
        softcap=None,
        ignore_index=ignore_index,
        **sample_arguments(op, first["logits"].shape[:-1], old_logp, advantages, ref_logp, weights),
        clip=clip,
        eps_low=eps_low,
        eps_high=eps_high,
        dual_clip=dual_clip,
        kl_coef=kl_coef,
        **reduction_arguments(op, reduction, divisor),
    )
    return policy_loss_from(results, results["logp"])


_cross_entropy = define_loss(
    "cross_entropy", f"Tensor target, {LOGIT_SCHEMA}, Scalar label_smoothing, Scalar z_loss, Tensor? class_weight"
)
_z_loss = define_loss("z_loss", "Tensor? mask, Scalar logit_scale")
_distill_loss = define_loss(
    "distill_loss",
    "Tensor teacher, Tensor? mask, str kind, Scalar beta, str teacher_format, Scalar temperature, "
    "Scalar? teacher_temperature, Scalar logit_scale",
)
_grpo_loss = define_loss(
    "grpo_loss",
    f"Tensor target, {LOGIT_SCHEMA}, {POLICY_SCHEMA}",
    f"Tensor loss, Tensor logp, {METRICS_SCHEMA}",
    logp=per_token("logits"),
    **METRIC_ALLOCATORS,
)
