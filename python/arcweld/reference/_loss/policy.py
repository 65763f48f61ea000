"""The clipped policy-gradient loss on log-probs."""

import torch
from torch import Tensor

from arcweld._loss.policy import PolicyLoss
from arcweld.reference._loss.reduction import reduce_rows


def policy_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    level: str = "token",
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    weights: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
) -> PolicyLoss:
    """`arcweld.policy_loss`, in float32 or wider."""
    masked = torch.zeros_like(logp, dtype=torch.bool) if mask is None else mask == 0
    logp = logp.to(torch.promote_types(logp.dtype, torch.float32)).masked_fill(masked, 0)

    def constant(tensor: Tensor) -> Tensor:
        return tensor.detach().to(logp.dtype).expand_as(logp).masked_fill(masked, 0)

    log_ratio = logp - constant(old_logp)
    if level == "sequence":
        log_ratio = log_ratio.sum(-1, keepdim=True) / (~masked).sum(-1, keepdim=True).clamp(min=1)
    ratio, advantages = log_ratio.exp(), constant(advantages)
    free, clipped = ratio * advantages, ratio.clamp(1 - eps_low, 1 + eps_high) * advantages
    losses = -torch.minimum(free, clipped)
    if weights is not None:
        losses = constant(weights) * losses

    kl = None
    if ref_logp is not None:
        d = constant(ref_logp) - logp
        divergence = d.expm1() - d.nan_to_num()
        kl = reduce_rows(divergence.detach(), masked, "mean", None)
        if kl_coef:
            losses = losses + kl_coef * divergence
    return PolicyLoss(
        loss=reduce_rows(losses, masked, reduction, divisor),
        logp=logp.detach(),
        clip_fraction=reduce_rows((clipped < free).to(logp.dtype), masked, "mean", None),
        kl=kl,
    )
