"""The head, through its whole logits."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from arcweld._softmax.tokens import TokenStats
from arcweld.reference._loss.logits import _normalize, _scale, cross_entropy, token_stats, widen


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, ignored: Tensor) -> Tensor:
    """The product is rounded to the inputs' dtype, and then widened."""
    logits = widen(hidden.masked_fill(ignored.unsqueeze(-1), 0) @ weight.T)
    return logits if bias is None else logits + bias.to(logits.dtype)


def _pick_listed(values: Tensor, ids: Tensor) -> Tensor:
    return values.gather(-1, ids.clamp(min=0).long()).masked_fill(ids < 0, 0)


def _normalize_over(z: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    """log p and lse within the support. A token of probability 0 passes on no gradient."""
    is_listed = z.new_zeros((*z.shape[:-1], z.shape[-1] + 1), dtype=torch.bool).scatter(-1, support.long() + 1, True)
    z = z.masked_fill(~is_listed[..., 1:], -math.inf)
    log_p, lse = _normalize(z)
    return log_p.masked_fill(z.isneginf(), -math.inf), lse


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
    entropy: bool = True,
    argmax: bool = False,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    top_k: int = 0,
    mean_logit: bool = False,
    collision: bool = False,
) -> TokenStats:
    """`arcweld.linear_token_stats` through whole logits, whatever `recompute` is."""
    ignored = target == ignore_index
    z = _scale(_logits(hidden, weight, bias, ignored), ignored, temperature, logit_scale, softcap)
    stats = token_stats(z, target, ignore_index=ignore_index, entropy=entropy, argmax=argmax)
    unlisted = ignored.unsqueeze(-1)
    more: dict[str, Tensor] = {}
    if top_k > 0 or collision or (ids is not None and support is None):
        log_p, _ = _normalize(z)
    if top_k > 0:
        top_ids = z.argsort(dim=-1, descending=True, stable=True)[..., :top_k].masked_fill(unlisted, -1)
        more |= {"top_ids": top_ids, "top_logp": _pick_listed(log_p, top_ids)}
    if mean_logit:
        more["mean_logit"] = z.detach().mean(-1)
    if collision:
        more["collision"] = (2 * log_p.detach()).logsumexp(-1).masked_fill(ignored, 0)
    if support is not None:
        log_p, lse = _normalize_over(z, support.masked_fill(unlisted, -1))
        logp = _pick_listed(log_p, target.masked_fill(ignored, -1).unsqueeze(-1)).squeeze(-1)
        more |= {"logp": logp, "lse": lse.masked_fill(ignored, 0)}
    if ids is not None:
        more["ids_logp"] = _pick_listed(log_p, ids.masked_fill(unlisted, -1))
    return replace(stats, **more)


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
) -> Tensor:
    """`arcweld.linear_logp` through whole logits, whatever `recompute` is."""
    return token_stats(
        _logits(hidden, weight, bias, target == ignore_index),
        target,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=False,
    ).logp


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
) -> Tensor:
    """`arcweld.linear_cross_entropy` through whole logits, whatever `recompute` and `max_kept_tokens` are."""
    return cross_entropy(
        _logits(hidden, weight, bias, target == ignore_index),
        target,
        reduction=reduction,
        divisor=divisor,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weight=class_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
    )
