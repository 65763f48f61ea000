"""Distillation between two heads, through their whole logits."""

import torch
from torch import Tensor

from arcweld._head.distill import DistillLoss
from arcweld.reference._head import _logits
from arcweld.reference._loss.logits import _expectation, _masked_rows, _normalize, _scale, distill_loss


def linear_distill_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    entropy: bool = False,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    recompute: bool | None = None,
) -> DistillLoss:
    """`arcweld.linear_distill_loss` through whole logits, whatever `recompute` is."""
    if teacher_temperature is None and temperature != 1:
        raise ValueError("linear_distill_loss: teacher_temperature must be given when temperature isn't 1")
    masked = _masked_rows(hidden, mask)
    z = _scale(_logits(hidden, weight, bias, masked), masked, temperature, logit_scale, softcap)
    with torch.no_grad():
        teacher = _logits(teacher_hidden, teacher_weight, teacher_bias, masked)
        teacher = _scale(teacher, masked, teacher_temperature or 1, teacher_logit_scale, teacher_softcap)
    loss = distill_loss(z, teacher, kind=kind, beta=beta, mask=mask, reduction=reduction, divisor=divisor)
    if not entropy:
        return DistillLoss(loss=loss)
    log_p, _ = _normalize(z)
    return DistillLoss(loss=loss, entropy=_expectation(log_p.exp(), -log_p).masked_fill(masked, 0))
