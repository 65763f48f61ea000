"""Packed sequences, spread out so that each starts a chunk. Only the device knows their lengths."""

from typing import NamedTuple

import torch
from torch import Tensor

from arcweld._linear_attention.chunks import CHUNK


class Ends(NamedTuple):
    """For each chunk, whether it is its sequence's first, and whether it is its last."""

    is_first: Tensor
    is_last: Tensor


class Packing:
    """There are as many chunks as any bounds could need. The spare ones hold only padding.

    If any bound is bad, every sequence counts as empty.

    Attributes:
        are_valid: Of the bounds, as a scalar.
        owners: Each chunk's sequence.
        is_padding: For each place in a chunk, whether no token has it.
    """

    def __init__(self, cu_seqlens: Tensor, tokens: int) -> None:
        """For at least one sequence and one token."""
        count, device = len(cu_seqlens) - 1, cu_seqlens.device
        bounds = cu_seqlens.long()
        self.are_valid = (bounds[1:] >= bounds[:-1]).all() & (bounds[0] >= 0) & (bounds[-1] <= tokens)
        bounds = bounds * self.are_valid
        begins, ends = bounds[:-1], bounds[1:]
        chunk_counts = (ends - begins + (CHUNK - 1)) // CHUNK
        chunk_ends = chunk_counts.cumsum(0)
        chunk_begins = chunk_ends - chunk_counts
        shifts = chunk_begins * CHUNK - begins

        chunks = torch.arange(min((tokens + (CHUNK - 1) * count) // CHUNK, tokens), device=device)
        self.owners = torch.searchsorted(chunk_ends, chunks, right=True).clamp_(max=count - 1)
        is_used = chunks < chunk_ends[-1]
        self.ends = Ends((chunks == chunk_begins[self.owners]) & is_used, chunks + 1 == chunk_ends[self.owners])

        sources = torch.arange(len(chunks) * CHUNK, device=device).view(-1, CHUNK) - shifts[self.owners, None]
        self.is_padding = (sources >= ends[self.owners, None]).flatten()
        self._sources = sources.flatten().clamp_(0, tokens - 1)

        indices = torch.arange(tokens, device=device)
        places = indices + shifts[torch.searchsorted(ends, indices, right=True).clamp_(max=count - 1)]
        self._is_outside = (indices < bounds[0]) | (indices >= bounds[-1])
        self._places = places.masked_fill_(self._is_outside, 0)

    def spread(self, x: Tensor) -> Tensor:
        """`[1, T, ...]` in the chunks' order, with 0 for padding."""
        return _clear(x.index_select(1, self._sources), self.is_padding)

    def clear_padding(self, spread: Tensor) -> Tensor:
        return _clear(spread, self.is_padding)

    def collect(self, spread: Tensor, out: Tensor) -> None:
        """The other way, with 0 for the tokens of no sequence."""
        _clear(torch.index_select(spread, 1, self._places, out=out), self._is_outside)


def _clear(x: Tensor, where: Tensor) -> Tensor:
    """Not by a product, which would let a NaN cross to another sequence."""
    return x.masked_fill_(where.view(-1, *[1] * (x.ndim - 2)), 0)
