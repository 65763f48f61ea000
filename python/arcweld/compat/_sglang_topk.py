"""SGLang's block selection for MiniMax's sparse attention."""

from torch import Tensor

from arcweld import block_topk, block_topk_pages


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None
) -> Tensor:
    """`arcweld.block_topk` under SGLang's signature."""
    return block_topk(score, seq_lens, block_size, topk, out=out)


def minimax_decode_topk_page_table(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """`arcweld.block_topk_pages` under SGLang's signature."""
    return block_topk_pages(score, seq_lens, req_to_token, slot_ids, block_size, topk, page_size)
