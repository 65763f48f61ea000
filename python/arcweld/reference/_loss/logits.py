"""The statistics and the losses on logits."""

import math

import torch
from torch import Tensor

from arcweld._loss.policy import PolicyLoss
from arcweld._softmax.tokens import TokenStats, token_temperatures
from arcweld.reference._loss.policy import policy_loss
from arcweld.reference._loss.reduction import reduce_rows


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scale(
    logits: Tensor, masked: Tensor, temperature: float | Tensor, logit_scale: float, softcap: float | None = None
) -> Tensor:
    """z, in at least float32. A masked row is all zeros, whatever it held."""
    z = widen(logits.masked_fill(masked.unsqueeze(-1), 0))
    if logit_scale != 1:
        z = z * logit_scale
    if softcap is not None:
        z = (softcap * torch.tanh(z / softcap)).masked_fill(z.isneginf(), -math.inf)
    if isinstance(temperature, Tensor):
        temperatures = token_temperatures("reference", temperature, masked.shape)
        return z / torch.where(masked, 1, temperatures).unsqueeze(-1).to(z.dtype)
    return z if temperature == 1 else z / temperature


def _normalize(z: Tensor) -> tuple[Tensor, Tensor]:
    """log p and lse. Where every token is banned they are -inf, not NaN."""
    all_banned = z.isneginf().all(-1, keepdim=True)
    z = z.masked_fill(all_banned, 0)
    log_p, lse = z.log_softmax(-1), z.logsumexp(-1, keepdim=True)
    return log_p.masked_fill(all_banned, -math.inf), lse.masked_fill(all_banned, -math.inf).squeeze(-1)


def _expectation(probabilities: Tensor, values: Tensor) -> Tensor:
    """A token of probability 0 adds nothing, even if its value is infinite or NaN."""
    return (probabilities * values.masked_fill(probabilities == 0, 0)).sum(-1)


def _jensen_shannon(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """A token that both ban stays out of the mixture, whose gradient it would make NaN."""
    if not 0 < beta < 1:
        raise ValueError(f"beta must be in (0, 1), but is {beta}")
    banned = log_p.isneginf() & log_q.isneginf()
    log_m = torch.logaddexp(log_p.masked_fill(banned, 0) + math.log1p(-beta), log_q + math.log(beta))
    return beta * _expectation(log_q.exp(), log_q - log_m) + (1 - beta) * _expectation(log_p.exp(), log_p - log_m)


def _pick(values: Tensor, target: Tensor, ignored: Tensor) -> Tensor:
    return values.gather(-1, target.masked_fill(ignored, 0).long().unsqueeze(-1)).squeeze(-1)


def _masked_rows(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits.new_zeros(logits.shape[:-1], dtype=torch.bool) if mask is None else mask == 0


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
) -> TokenStats:
    """`arcweld.token_stats`."""
    ignored = target == ignore_index
    z = _scale(logits, ignored, temperature, logit_scale, softcap)
    log_p, lse = _normalize(z)
    return TokenStats(
        logp=_pick(log_p, target, ignored).masked_fill(ignored, 0),
        lse=lse.masked_fill(ignored, 0),
        entropy=_expectation(log_p.exp(), -log_p).masked_fill(ignored, 0) if entropy else None,
        argmax=z.argmax(-1).masked_fill(ignored, -1) if argmax else None,
    )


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
) -> Tensor:
    """`arcweld.cross_entropy`. A term whose weight is 0 is left out, since it may be infinite."""
    ignored = target == ignore_index
    z = _scale(logits, ignored, 1, logit_scale, softcap)
    log_p, lse = _normalize(z)
    losses = torch.zeros_like(lse)
    if label_smoothing < 1:
        losses = losses - (1 - label_smoothing) * _pick(log_p, target, ignored)
    if z_loss > 0:
        losses = losses + z_loss * lse.square()
    counts = None
    if class_weight is not None:
        class_weight = class_weight.detach().to(z.dtype)
        counts = _pick(class_weight.expand_as(z), target, ignored)
        losses = counts * losses.masked_fill(counts == 0, 0)
    if label_smoothing > 0:
        allowed = (~z.isneginf()).to(z.dtype)
        shares = allowed / allowed.sum(-1, keepdim=True).clamp(min=1)
        if class_weight is not None:
            shares = shares * class_weight
        losses = losses - label_smoothing * _expectation(shares, log_p)
    return reduce_rows(losses, ignored, reduction, divisor, counts)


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
) -> Tensor:
    """`arcweld.distill_loss`."""
    masked = _masked_rows(logits, mask)
    log_p, _ = _normalize(_scale(logits, masked, temperature, logit_scale))
    if teacher_format == "logits":
        if teacher_temperature is None:
            if temperature != 1:
                raise ValueError("distill_loss: teacher_temperature must be given when temperature isn't 1")
            teacher_temperature = 1
        log_q, _ = _normalize(_scale(teacher.detach(), masked, teacher_temperature, logit_scale))
        q = log_q.exp()
    elif teacher_format == "probabilities":
        q = widen(teacher.detach().masked_fill(masked.unsqueeze(-1), 1))
        log_q = q.log()
    else:
        raise ValueError(f"teacher_format must be 'logits' or 'probabilities', but is {teacher_format!r}")

    if kind == "cross_entropy":
        losses = _expectation(q, -log_p)
    elif kind == "forward_kl":
        losses = _expectation(q, log_q - log_p)
    elif kind == "reverse_kl":
        # A token that only the teacher bans makes the loss infinite. Kept out of the sum, it makes no gradient NaN.
        p, banned = log_p.exp(), log_q.isneginf()
        is_infinite = (banned & (p > 0)).any(-1)
        losses = _expectation(p, log_p - log_q.masked_fill(banned, 0)).masked_fill(is_infinite, math.inf)
    elif kind == "jsd":
        losses = _jensen_shannon(log_p, log_q, beta)
    else:
        raise ValueError(f"kind must be 'cross_entropy', 'forward_kl', 'reverse_kl' or 'jsd', but is {kind!r}")
    return reduce_rows(losses, masked, reduction, divisor)


def z_loss(
    logits: Tensor,
    *,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
) -> Tensor:
    """`arcweld.z_loss`."""
    masked = _masked_rows(logits, mask)
    _, lse = _normalize(_scale(logits, masked, 1, logit_scale))
    return reduce_rows(lse.square(), masked, reduction, divisor)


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
) -> PolicyLoss:
    """`arcweld.grpo_loss`."""
    stats = token_stats(
        logits, target, temperature=temperature, logit_scale=logit_scale, ignore_index=ignore_index, entropy=False
    )
    return policy_loss(
        stats.logp,
        old_logp,
        advantages,
        target != ignore_index,
        clip=clip,
        eps_low=eps_low,
        eps_high=eps_high,
        dual_clip=dual_clip,
        ref_logp=ref_logp,
        kl_coef=kl_coef,
        weights=weights,
        reduction=reduction,
        divisor=divisor,
    )
