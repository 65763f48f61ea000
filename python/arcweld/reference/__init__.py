"""Plain PyTorch versions of every op: the tests' oracle, the benchmark's baseline and the docs' formulas.

They compute in their inputs' dtype, so float64 inputs give the truth. No op falls back to them.
"""

from arcweld.reference._gated_delta import gated_delta_rule, gdn_decode
from arcweld.reference._head import linear_logp
from arcweld.reference._nvfp4 import nvfp4_dequantize, nvfp4_quantize, silu_mul_nvfp4
from arcweld.reference._topk import block_topk, block_topk_pages

__all__ = [
    "block_topk",
    "block_topk_pages",
    "gated_delta_rule",
    "gdn_decode",
    "linear_logp",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "silu_mul_nvfp4",
]
