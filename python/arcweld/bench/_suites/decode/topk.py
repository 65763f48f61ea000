"""Block top-k at MiniMax-M3's sizes. Scores are float32 whatever the run's dtype, as its indexer writes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work

BLOCK_SIZE = 128
PAGE_SIZE = 64
K = 16
LEAST_WIDTH = 4096
FORCED_SCORE = 1e29
CONTEXTS = (4096, 32768, 131072, 524288)
SHAPES = [(batch, context) for context in CONTEXTS for batch in (1, 4, 16, 64, 256)]
CORNERS = [(batch, context) for context in CONTEXTS for batch in (1, 256)]


def whole_sectors(*sizes: int) -> int:
    """Memory moves 32 bytes at a time."""
    return sum(-(-size // 32) * 32 for size in sizes)


def clustered(score: Tensor) -> Tensor:
    """Neighbouring floats, in random order."""
    return 1 + score.argsort() * 2.0**-23


def make_case(
    batch: int, context: int, *, dtype: torch.dtype, device: torch.device, reshape: Callable[[Tensor], Tensor] | None
) -> Case:
    blocks = -(-context // BLOCK_SIZE)
    score = 5 * torch.randn(1, batch, max(1 << (blocks - 1).bit_length(), LEAST_WIDTH), device=device)
    score = reshape(score) if reshape else score
    score[..., blocks - 1] = FORCED_SCORE
    seq_lens = torch.full((batch,), context, dtype=torch.int32, device=device)
    return Case(
        inputs={"score": score, "seq_lens": seq_lens, "block_size": BLOCK_SIZE, "k": K},
        forward=Work(read=whole_sectors(score[..., :blocks].nbytes, seq_lens.nbytes), written=4 * batch * K),
    )


def make_paged_case(batch: int, context: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    """A few requests stand for all: a table for each would leave room for too few copies of the inputs."""
    case = make_case(batch, context, dtype=dtype, device=device, reshape=None)
    requests = min(batch, 4)
    req_to_token = torch.arange(requests * context, dtype=torch.int32, device=device).view(requests, context)
    slot_ids = torch.arange(batch, device=device) % requests
    table_bytes = 4 * batch * K * (BLOCK_SIZE // PAGE_SIZE)
    return Case(
        inputs={**case.inputs, "req_to_token": req_to_token, "slot_ids": slot_ids, "page_size": PAGE_SIZE},
        forward=Work(
            read=whole_sectors(case.forward.read, slot_ids.nbytes, table_bytes),
            written=whole_sectors(table_bytes, 4 * batch),
        ),
    )


def torch_topk(score: Tensor, seq_lens: Tensor, block_size: int, k: int) -> Tensor:
    is_dead = torch.arange(0, score.shape[-1] * block_size, block_size, device=score.device) >= seq_lens[:, None]
    ids = score.masked_fill(is_dead, -torch.inf).topk(k, sorted=False).indices.int().sort().values
    return ids.masked_fill(ids * block_size >= seq_lens[:, None], -1)


def two_stage(**inputs: Any) -> Tensor:
    from arcweld.bench._split_topk import split_topk

    return split_topk(**inputs)


def selection(name: str, shapes: list[tuple[int, int]], reshape: Callable[[Tensor], Tensor] | None = None) -> Suite:
    return Suite(
        name,
        dims=["B", "context"],
        shapes=shapes,
        cpu_shapes=CORNERS,
        case=partial(make_case, reshape=reshape),
        reference=reference.block_topk,
        outputs=["ids"],
        variants=[
            Variant("arcweld", arcweld.block_topk),
            Variant("torch.topk", torch_topk, peer=True),
            Variant("two-stage", two_stage, peer=True, requires="triton.language:topk", devices=["cuda"]),
        ],
    )


block_topk = selection("block_topk", SHAPES)
block_topk_clustered = selection("block_topk_clustered", CORNERS, clustered)
block_topk_equal = selection("block_topk_equal", CORNERS, torch.ones_like)

block_topk_pages = Suite(
    "block_topk_pages",
    dims=["B", "context"],
    shapes=CORNERS,
    case=make_paged_case,
    reference=reference.block_topk_pages,
    outputs=["page_table", "lengths"],
    variants=[Variant("arcweld", arcweld.block_topk_pages)],
)
