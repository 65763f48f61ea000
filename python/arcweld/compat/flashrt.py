"""FlashRT's fused SiLU-mul to NVFP4. The bytes are FlashRT's, except that a scale of 448 is `0x7E`, not `0xFE`."""

from torch import Tensor

import arcweld

__all__ = [
    "nvfp4_swizzled_scale_bytes",
    "silu_mul_merged_quant_nvfp4_swizzled_bf16",
    "silu_mul_quant_nvfp4_swizzled_bf16",
]


def silu_mul_quant_nvfp4_swizzled_bf16(
    gate: Tensor, up: Tensor, *, packed: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`arcweld.silu_mul_nvfp4` with `rounding="flashrt"`."""
    return arcweld.silu_mul_nvfp4(gate, up, rounding="flashrt", packed=packed, scales=scales)


def silu_mul_merged_quant_nvfp4_swizzled_bf16(
    merged_gate_up: Tensor, *, packed: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same for one `[rows, 2 * cols]` tensor, gate half first."""
    return arcweld.silu_mul_nvfp4(merged_gate_up, rounding="flashrt", packed=packed, scales=scales)


def nvfp4_swizzled_scale_bytes(rows: int, cols: int) -> int:
    """`arcweld.nvfp4_scale_bytes`, which like FlashRT refuses an empty shape."""
    for name, size in (("rows", rows), ("cols", cols)):
        if size <= 0:
            raise ValueError(f"nvfp4_swizzled_scale_bytes: {name} must be positive, but is {size}")
    return arcweld.nvfp4_scale_bytes(rows, cols)
