"""Block top-k: which blocks of the key-value cache each head of a sparse attention reads."""

import torch
from torch import Tensor

from arcweld._arguments import INTEGER, TENSOR, require
from arcweld._library import CONSTANTS, Args, call_native, define_writing_op

# C++ refuses sizes past its limits by name. Allocating their outputs first would fail with a worse message.
_MAX_K = CONSTANTS["BlockTopkInputs::kMaxK"]
_MAX_ENTRIES = CONSTANTS["BlockTopkPages::kMaxEntries"]


def block_topk(score: Tensor, seq_lens: Tensor, block_size: int, k: int, *, out: Tensor | None = None) -> Tensor:
    """The ids of each row's `k` best live blocks in ascending order, and then -1.

    Sequence `b` has `n = min(ceil(seq_lens[b] / block_size), S)` live blocks, and no score from column `n` on is read.
    Selection is exact. The lower id wins a tie, -0 equals +0, and NaN counts as -inf.

    Args:
        score: `[heads, B, S]`, in bfloat16, float16 or float32.
        seq_lens: `[B]`, in tokens, int32 or int64. A negative length raises `IndexError` on the CPU. On a GPU it gives
            rows of -1, unless the call is under `arcweld.checked()`.
        block_size: Tokens in a block.
        k: From 1 to 8192.
        out: Where to write the result.

    Returns:
        `[heads, B, k]`, int32.
    """
    if out is None:
        require("block_topk", TENSOR, score=score)
        require("block_topk", INTEGER, k=k)
        out = score.new_empty((*score.shape[:2], k if 0 < k <= _MAX_K else 0), dtype=torch.int32)
    _select(score=score, seq_lens=seq_lens, block_size=block_size, k=k, out=out)
    return out


def block_topk_pages(
    score: Tensor,
    seq_lens: Tensor,
    req_to_token: Tensor,
    slot_ids: Tensor,
    block_size: int,
    k: int,
    page_size: int,
    *,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Selects blocks `c[0] < c[1] < ...` as `block_topk` does, and gives their pages and their number of tokens.

    With `m = block_size // page_size`, row `b * heads + h` of the results holds, and is 0 past the selection:

        position = min(c[i] * block_size + j * page_size, M - 1)
        page_table[row, i * m + j] = req_to_token[slot_ids[b], position] // page_size * heads + h
        lengths[row] = sum(min(block_size, seq_lens[b] - c[i] * block_size) for each i)

    Args:
        score: As in `block_topk`, like `seq_lens`, `block_size` and `k`.
        req_to_token: `[requests, M]`, int32: the place in the cache of each request's each token.
        slot_ids: `[B]`, int32 or int64: each sequence's request. One outside `[0, requests)`, or a negative length,
            raises `IndexError` on the CPU. On a GPU it gives rows and lengths of -1, unless the call is under
            `arcweld.checked()`.
        page_size: Tokens in a page. It divides `block_size`.
        page_table: Where to write the first result.
        lengths: Where to write the second.

    Returns:
        `page_table`, `[B * heads, k * m]`, and `lengths`, `[B * heads]`. Both are int32.
    """
    if page_table is None:
        require("block_topk_pages", INTEGER, block_size=block_size, k=k, page_size=page_size)
        entries = k * (block_size // page_size) if page_size > 0 and 0 < k <= _MAX_K else 0
        page_table = _new_rows(score, entries if 0 < entries <= _MAX_ENTRIES else 0)
    if lengths is None:
        lengths = _new_rows(score)
    _select_pages(
        score=score,
        seq_lens=seq_lens,
        req_to_token=req_to_token,
        slot_ids=slot_ids,
        block_size=block_size,
        k=k,
        page_size=page_size,
        page_table=page_table,
        lengths=lengths,
    )
    return page_table, lengths


def _new_rows(score: Tensor, *width: int) -> Tensor:
    require("block_topk_pages", TENSOR, score=score)
    rows = score.shape[0] * score.shape[1] if score.ndim == 3 else 0
    return score.new_empty((rows, *width), dtype=torch.int32)


def _check_lengths(op: str, args: Args, slot_ids: Tensor | None = None, requests: int = 0) -> None:
    indices = {"seq_lens": args["seq_lens"].cpu(), "slot_ids": slot_ids}
    call_native("check_topk_indices", indices | {"requests": requests, "op": op})


def _check_lengths_and_slots(op: str, args: Args) -> None:
    if args["req_to_token"].ndim == 2:  # The op itself refuses any other.
        _check_lengths(op, args, args["slot_ids"].cpu(), len(args["req_to_token"]))


_select = define_writing_op(
    "block_topk(Tensor score, Tensor seq_lens, SymInt block_size, SymInt k, Tensor(a!) out) -> ()",
    check=_check_lengths,
)
_select_pages = define_writing_op(
    "block_topk_pages(Tensor score, Tensor seq_lens, Tensor req_to_token, Tensor slot_ids, "
    "SymInt block_size, SymInt k, SymInt page_size, Tensor(a!) page_table, Tensor(b!) lengths) -> ()",
    check=_check_lengths_and_slots,
)
