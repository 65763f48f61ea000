"""A two-stage top-k in Triton, for comparison: the best of each chunk of a row, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 256
_NO_KEY = tl.constexpr(-(1 << 63))
_LAST_ID = tl.constexpr((1 << 31) - 1)


@triton.jit  # type: ignore[untyped-decorator]
def _best_of_chunk(
    score: tl.tensor,
    seq_lens: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    block_size: tl.tensor,
    chunk: tl.constexpr,
    k: tl.constexpr,
) -> None:
    row, part = tl.program_id(0), tl.program_id(1)
    count = tl.minimum(tl.cdiv(tl.load(seq_lens + row), block_size), width)
    if part * chunk < count:
        ids = part * chunk + tl.arange(0, chunk)
        bits = tl.load(score + row * width + ids, ids < count).to(tl.int32, bitcast=True)
        # The high half orders as the score does, and the low half lets the lower id win a tie.
        packed = (bits ^ (bits >> 31 & _LAST_ID)).to(tl.int64) << 32 | (ids ^ _LAST_ID)
        best = tl.topk(tl.where(ids < count, packed, tl.full([], _NO_KEY, tl.int64)), k)
        tl.store(keys + (row * tl.num_programs(1) + part) * k + tl.arange(0, k), best)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(
    keys: tl.tensor,
    seq_lens: tl.tensor,
    out: tl.tensor,
    block_size: tl.tensor,
    chunk: tl.constexpr,
    chunks: tl.constexpr,
    k: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    at = tl.arange(0, chunks * k)
    is_written = at // k * chunk * block_size < tl.load(seq_lens + row)
    best = tl.topk(tl.load(keys + row * chunks * k + at, is_written, other=_NO_KEY), k)
    ids = tl.sort(best.to(tl.int32) ^ _LAST_ID)
    tl.store(out + row * k + tl.arange(0, k), tl.where(ids == _LAST_ID, -1, ids))


def split_topk(score: Tensor, seq_lens: Tensor, block_size: int, k: int) -> Tensor:
    """Takes one head of contiguous float32 scores with no NaN. `k` and the width are powers of two."""
    _, batch, width = score.shape
    chunks = width // _CHUNK
    keys = score.new_empty((batch, chunks, k), dtype=torch.int64)
    out = score.new_empty((1, batch, k), dtype=torch.int32)
    _best_of_chunk[batch, chunks](score, seq_lens, keys, width, block_size, _CHUNK, k)
    _merge[batch,](keys, seq_lens, out, block_size, _CHUNK, chunks, k)
    return out
