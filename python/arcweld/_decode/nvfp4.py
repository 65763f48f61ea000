"""NVFP4: 4-bit floats with an E4M3 scale for each 16 columns, laid out for block-scaled matrix products."""

import math
from typing import Literal

import torch
from torch import Tensor

from arcweld._arguments import INTEGER, TENSOR, require
from arcweld._library import define_writing_op

Rounding = Literal["nearest", "flashrt"]


def silu_mul_nvfp4(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    global_scale: Tensor | None = None,
    rounding: Rounding = "nearest",
    packed: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `silu(gate) * up`, rounded to their dtype, to NVFP4 in one launch.

    Args:
        gate: `[..., cols]`, in bfloat16, float16 or float32, with `cols` a multiple of 16. Without `up` it is
            `[..., 2 * cols]`, gate half first.
        up: Of the same shape and dtype.
        global_scale, rounding, packed, scales: As for `nvfp4_quantize`.

    Returns:
        `(packed, scales)`.
    """
    if packed is None or scales is None:
        require("silu_mul_nvfp4", TENSOR, gate=gate)
        packed, scales = _allocate(gate, 2 if up is None else 1, packed, scales)
    _silu_mul(gate=gate, up=up, global_scale=global_scale, rounding=rounding, packed=packed, scales=scales)
    return packed, scales


def nvfp4_quantize(
    x: Tensor,
    *,
    global_scale: Tensor | None = None,
    rounding: Rounding = "nearest",
    packed: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `x` to NVFP4. A value decodes as `code * scale / global_scale`.

    Args:
        x: `[..., cols]`, in bfloat16, float16 or float32, with `cols` a multiple of 16. Leading dimensions count as
            rows. A block of 16 that holds a NaN gets a NaN scale.
        global_scale: One float32 on the same device, by default 1. Outside `[1e-30, 1e30]` it makes every scale NaN.
        rounding: `"nearest"` as in TensorRT-LLM, FlashInfer and vLLM, or `"flashrt"`, which takes only bfloat16 and
            no global scale.
        packed: Receives the nibbles, the even column in the low one: `[..., cols // 2]`, uint8, contiguous.
        scales: Receives the swizzled scales: flat, uint8, contiguous, of at least `nvfp4_scale_bytes(rows, cols)`.

    Returns:
        `(packed, scales)`.
    """
    if packed is None or scales is None:
        require("nvfp4_quantize", TENSOR, x=x)
        packed, scales = _allocate(x, 1, packed, scales)
    _quantize(x=x, global_scale=global_scale, rounding=rounding, packed=packed, scales=scales)
    return packed, scales


def nvfp4_dequantize(
    packed: Tensor, scales: Tensor, *, global_scale: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decodes what `nvfp4_quantize` returned, as `[..., cols]` in bfloat16, float16 or float32."""
    require("nvfp4_dequantize", TENSOR, packed=packed)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"nvfp4_dequantize: dtype must be bfloat16, float16 or float32, but is {dtype!r}")
    leading, width = _split_shape(packed)
    out = packed.new_empty((*leading, 2 * width), dtype=dtype)
    _dequantize(packed=packed, scales=scales, global_scale=global_scale, out=out)
    return out


def nvfp4_scale_bytes(rows: int, cols: int) -> int:
    """The size of `scales` for a `[rows, cols]` input: `ceil(rows / 128) * ceil(cols / 64) * 512`."""
    require("nvfp4_scale_bytes", INTEGER, rows=rows, cols=cols)
    if rows < 0:
        raise ValueError(f"nvfp4_scale_bytes: rows must not be negative, but is {rows}")
    if cols < 0 or cols % 16 != 0:
        raise ValueError(f"nvfp4_scale_bytes: cols must be a multiple of 16 and not negative, but is {cols}")
    return _scale_bytes(rows, cols)


def _scale_bytes(rows: int, cols: int) -> int:
    """In Python, so that it takes symbolic sizes."""
    return (rows + 127) // 128 * ((cols + 63) // 64) * 512


def _split_shape(tensor: Tensor) -> tuple[list[int], int]:
    """Takes any shape: C++ refuses a wrong one by name."""
    *leading, width = tensor.shape if tensor.ndim else (0,)
    return leading, width


def _allocate(source: Tensor, parts: int, packed: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    leading, width = _split_shape(source)
    cols = width // parts
    if packed is None:
        packed = source.new_empty((*leading, cols // 2), dtype=torch.uint8)
    if scales is None:
        scales = source.new_empty(_scale_bytes(math.prod(leading), cols), dtype=torch.uint8)
    return packed, scales


_QUANTIZATION = "Tensor? global_scale, str rounding, Tensor(a!) packed, Tensor(b!) scales"
_silu_mul = define_writing_op(f"silu_mul_nvfp4(Tensor gate, Tensor? up, {_QUANTIZATION}) -> ()")
_quantize = define_writing_op(f"nvfp4_quantize(Tensor x, {_QUANTIZATION}) -> ()")
_dequantize = define_writing_op(
    "nvfp4_dequantize(Tensor packed, Tensor scales, Tensor? global_scale, Tensor(a!) out) -> ()"
)
