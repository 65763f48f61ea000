"""The truth of a softmax over a vocabulary, whose float64 intermediates wouldn't fit in memory."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 1 << 27


def chunked_if_float64(function: Callable[..., Tensor], logits_per_row: int, **by_row: Tensor) -> Tensor:
    """`function(**by_row)`. In float64 it takes a few rows at a time, and backward recomputes them."""
    if all(tensor.dtype != torch.float64 for tensor in by_row.values()):
        return function(**by_row)

    def run_chunk(*tensors: Tensor) -> Tensor:
        return function(**dict(zip(by_row, tensors, strict=True)))

    rows = max(CHUNK_LOGITS // logits_per_row, 1)
    chunks = zip(*(tensor.split(rows) for tensor in by_row.values()), strict=True)
    return torch.cat([checkpoint(run_chunk, *chunk, use_reentrant=False) for chunk in chunks])
