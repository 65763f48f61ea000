"""Block top-k."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def block_topk(score: Tensor, seq_lens: Tensor, block_size: int, k: int) -> Tensor:
    """`arcweld.block_topk` through a stable sort of whole rows."""
    width = score.shape[-1]
    is_live = torch.arange(width, device=score.device) * block_size < seq_lens[:, None]
    merit = score.masked_fill(score.isnan() | ~is_live, -math.inf) + 0.0  # The sum turns -0 into +0.
    best = merit.sort(descending=True, stable=True).indices[..., :k]
    ids = best.sort().values
    ids = ids.masked_fill(ids >= is_live.sum(-1, keepdim=True), -1)
    return functional.pad(ids, (0, max(k - width, 0)), value=-1).int()


def block_topk_pages(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, k: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """`arcweld.block_topk_pages` through `block_topk` and a gather."""
    heads = len(score)
    ids = block_topk(score, seq_lens, block_size, k).transpose(0, 1).long()  # [B, heads, k]
    first_tokens = ids * block_size
    positions = first_tokens[..., None] + torch.arange(0, block_size, page_size, device=score.device)
    places = req_to_token[slot_ids[:, None, None, None], positions.clamp(0, req_to_token.shape[1] - 1)]
    pages = places // page_size * heads + torch.arange(heads, device=score.device)[:, None, None]
    page_table = pages.masked_fill(ids[..., None] < 0, 0).flatten(2).flatten(0, 1)
    lengths = (seq_lens[:, None, None] - first_tokens).clamp(max=block_size).masked_fill(ids < 0, 0).sum(-1)
    return page_table.int(), lengths.flatten().int()
