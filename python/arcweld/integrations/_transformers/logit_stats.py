"""What `linear_token_stats` gives, for a head that has had to compute its logits. `token_stats` has only some of it."""

import dataclasses
import math

import torch
from torch import Tensor

import arcweld
from arcweld._softmax.tokens import token_temperatures


def stats_of_logits(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor,
    entropy: bool,
    argmax: bool,
    ids: Tensor | None,
    support: Tensor | None,
    top_k: int,
    mean_logit: bool,
    collision: bool,
) -> arcweld.TokenStats:
    stats = arcweld.token_stats(logits, target, temperature=temperature, entropy=entropy, argmax=argmax)
    if ids is None and support is None and not (top_k or mean_logit or collision):
        return stats
    if isinstance(temperature, Tensor):
        temperature = token_temperatures("token_logps", temperature, target.shape)[..., None].float()
    is_ignored, target = target[..., None] < 0, target[..., None].long()
    z, lse, more = (logits.float() / temperature).masked_fill(is_ignored, 0), stats.lse[..., None], {}

    def log_probs(tokens: Tensor) -> Tensor:
        picked = z.gather(-1, tokens.long().masked_fill(is_absent := is_ignored | (tokens == -1), 0))
        return (picked - lse).masked_fill(picked.isneginf(), -math.inf).masked_fill(is_absent, 0)

    if top_k:
        more["top_ids"] = z.argsort(dim=-1, descending=True, stable=True)[..., :top_k].masked_fill(is_ignored, -1)
        more["top_logp"] = log_probs(more["top_ids"])
    if mean_logit:
        more["mean_logit"] = z.detach().mean(-1)
    if collision:
        more["collision"] = (2 * (z - lse).detach()).logsumexp(-1).masked_fill(is_ignored[..., 0], 0)
    if support is not None:
        # Padding lands in a spare first column.
        is_outside = torch.ones((*z.shape[:-1], z.shape[-1] + 1), dtype=torch.bool, device=z.device)
        is_outside.scatter_(-1, support.long().masked_fill(is_ignored, -1) + 1, False)
        z = z.masked_fill(is_outside[..., 1:], -math.inf)
        lse = z.logsumexp(-1, keepdim=True).masked_fill(is_ignored, 0)
        more |= {"logp": log_probs(target)[..., 0], "lse": lse[..., 0]}
    if ids is not None:
        more["ids_logp"] = log_probs(ids)
    return dataclasses.replace(stats, **more)
