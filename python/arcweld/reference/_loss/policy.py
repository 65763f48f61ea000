"""The clipped policy-gradient loss on log-probs."""

import torch
from torch import Tensor

from arcweld._loss.policy import PolicyLoss
from arcweld.reference._loss.reduction import reduce_rows


def _sequence_means(values: Tensor, masked: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """For each token, the mean over its sequence's unmasked tokens. `values` is 0 for the masked ones."""
    if cu_seqlens is None:
        return values.sum(-1, keepdim=True) / (~masked).sum(-1, keepdim=True).clamp(min=1)
    tokens = torch.arange(values.numel(), device=values.device)
    sequence = torch.bucketize(tokens, cu_seqlens.long().contiguous(), right=True)

    def totals(terms: Tensor) -> Tensor:
        return values.new_zeros(len(cu_seqlens) + 1).index_add(0, sequence, terms.flatten().to(values.dtype))

    return (totals(values) / totals(~masked).clamp(min=1))[sequence].view(values.shape)


def policy_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    level: str = "token",
    cu_seqlens: Tensor | None = None,
    clip: str = "ppo",
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    dual_clip: float | None = None,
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
        log_ratio = _sequence_means(log_ratio, masked, cu_seqlens)
    ratio, advantages = log_ratio.exp(), constant(advantages)
    clamped = ratio.clamp(1 - eps_low, 1 + eps_high)
    if clip == "cispo":
        slopes = -clamped.detach() * advantages
        losses, is_clipped = slopes * logp.masked_fill((slopes == 0) & logp.isinf(), 0), clamped != ratio
    elif clip == "ppo":
        free = ratio * advantages
        gains = torch.minimum(free, clamped * advantages)
        is_clipped = gains < free
        if dual_clip is not None:
            is_beyond = (advantages < 0) & (ratio > dual_clip)
            gains, is_clipped = torch.where(is_beyond, dual_clip * advantages, gains), is_clipped | is_beyond
        losses = -gains
    else:
        raise ValueError(f"clip must be 'ppo' or 'cispo', but is {clip!r}")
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
        clip_fraction=reduce_rows(is_clipped.expand_as(logp).to(logp.dtype), masked, "mean", None),
        kl=kl,
    )
