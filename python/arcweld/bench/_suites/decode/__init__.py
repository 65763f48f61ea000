"""The decode ops."""

from arcweld.bench._suites.decode.gated_delta import gdn_decode, gdn_decode_bf16_state
from arcweld.bench._suites.decode.nvfp4 import silu_mul_nvfp4, silu_mul_nvfp4_grid
from arcweld.bench._suites.decode.topk import block_topk, block_topk_clustered, block_topk_equal, block_topk_pages

__all__ = [
    "block_topk",
    "block_topk_clustered",
    "block_topk_equal",
    "block_topk_pages",
    "gdn_decode",
    "gdn_decode_bf16_state",
    "silu_mul_nvfp4",
    "silu_mul_nvfp4_grid",
]
