"""NVFP4: quantising, decoding and the layout of the scales."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_CODE_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NAN_SCALE = 0x7F


def silu_mul_nvfp4(
    gate: Tensor, up: Tensor | None = None, *, global_scale: Tensor | None = None, rounding: str = "nearest"
) -> tuple[Tensor, Tensor]:
    """`arcweld.silu_mul_nvfp4`, with the product stored in between."""
    if up is None:
        gate, up = gate.chunk(2, -1)
    wide = gate.to(torch.promote_types(gate.dtype, torch.float32))
    silu = wide / (1 + torch.exp(-wide))
    if rounding == "flashrt":
        silu = silu.to(gate.dtype)
    return nvfp4_quantize((silu * up).to(gate.dtype), global_scale=global_scale, rounding=rounding)


def nvfp4_quantize(
    x: Tensor, *, global_scale: Tensor | None = None, rounding: str = "nearest"
) -> tuple[Tensor, Tensor]:
    """`arcweld.nvfp4_quantize`. The format is defined by fp32 arithmetic, so this uses it whatever the dtype."""
    *leading, cols = x.shape
    blocks = x.float().reshape(math.prod(leading), cols // 16, 16)
    one = blocks.new_ones(())
    global_scale = one if global_scale is None else global_scale.float().reshape(())
    is_nearest = rounding == "nearest"

    # On a GPU, PyTorch would turn a division by the number 6 into a product.
    ideal = global_scale * (blocks.abs().amax(-1, keepdim=True) / (6 * one))
    scale_bytes = ideal.clamp(max=448).to(torch.float8_e4m3fn).view(torch.uint8)
    if not is_nearest:
        scale_bytes = (scale_bytes + (_scale_values(scale_bytes) < ideal)).masked_fill(ideal > 240, 0x7E)
    scale = _scale_values(scale_bytes)
    scaled = blocks * (global_scale / scale).masked_fill(scale == 0, 0)

    nibbles = 8 * (blocks.signbit() if is_nearest else scaled < 0).to(torch.uint8)
    magnitude = scaled.abs()
    for code in range(1, 8):
        middle = (_CODE_VALUES[code - 1] + _CODE_VALUES[code]) / 2
        nibbles += magnitude > middle if is_nearest and code % 2 else magnitude >= middle
    nibbles = nibbles.masked_fill(ideal.isnan(), 0)
    packed = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).reshape(*leading, cols // 2)
    return packed, swizzle(scale_bytes.masked_fill(ideal.isnan(), _NAN_SCALE).squeeze(-1))


def nvfp4_dequantize(
    packed: Tensor, scales: Tensor, *, global_scale: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`arcweld.nvfp4_dequantize`."""
    *leading, half = packed.shape
    rows, blocks = math.prod(leading), half // 8
    nibbles = torch.stack([packed % 16, packed // 16], -1).reshape(rows, blocks, 16)
    magnitude = torch.zeros_like(nibbles, dtype=torch.float32)
    for code, value in enumerate(_CODE_VALUES):
        magnitude.masked_fill_(nibbles % 8 == code, value)
    values = magnitude.where(nibbles < 8, -magnitude) * _scale_values(unswizzle(scales, rows, blocks)).unsqueeze(-1)
    if global_scale is not None:
        values = values / global_scale.reshape(())
    return values.reshape(*leading, 2 * half).to(dtype)


def swizzle(scales: Tensor) -> Tensor:
    """From `[rows, blocks]` to tiles of 128 rows by 4 blocks."""
    rows, blocks = scales.shape
    down, across = math.ceil(rows / 128), math.ceil(blocks / 4)
    padded = functional.pad(scales, (0, 4 * across - blocks, 0, 128 * down - rows))
    return padded.reshape(down, 4, 32, across, 4).transpose(1, 3).flatten()


def unswizzle(scales: Tensor, rows: int, blocks: int) -> Tensor:
    down, across = math.ceil(rows / 128), math.ceil(blocks / 4)
    tiles = scales[: down * across * 512].reshape(down, across, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(128 * down, 4 * across)[:rows, :blocks]


def _scale_values(scale_bytes: Tensor) -> Tensor:
    return scale_bytes.view(torch.float8_e4m3fn).float()
