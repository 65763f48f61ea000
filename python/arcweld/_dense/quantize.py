"""Matrices in E4M3: by Hopper's kernels, and elsewhere by the same arithmetic in PyTorch, to the bit."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from arcweld._cublas import endangered_terms
from arcweld._dense.gates import differentiate_gate
from arcweld._dense.tiers import aligned, aligned_rows, as_rows, has_kernels, is_fused
from arcweld._library import CONSTANTS, Args, call_native

GRANULE = 16  # Of every width.
_TOKEN_GRANULE = 128  # A transposed copy's rows are whole cache lines, and whole k-steps.
_E4M3 = torch.float8_e4m3fn
_LARGEST = 448
# Left to themselves, tensor cores sum FP8 in about 14 bits, and a longer sum would begin to drop its terms.
_MOST_FAST_TERMS = 2**14
_EMULATED_BLOCK = 2**13
_BLOCKS = ("block0", "block1", "block2")


class Fp8(NamedTuple):
    """`values` has the bytes, and `scales` one for each of its rows."""

    values: Tensor
    scales: Tensor

    @staticmethod
    def empty(rows: int, cols: int, device: torch.device) -> "Fp8":
        values = torch.empty(rows, cols, dtype=torch.uint8, device=device)
        return Fp8(values, values.new_empty(rows, dtype=torch.float32))


def quantize(blocks: Sequence[Tensor], out: Fp8) -> None:
    """The rows of the blocks, one below the other."""
    if has_kernels(blocks[0]):
        args = dict(zip_longest(_BLOCKS, map(aligned_rows, blocks)))
        return call_native("fp8_quantize", args | {"values": out.values, "scales": out.scales})
    start = 0
    for x in (as_rows(each.detach()) for each in blocks):
        rows = slice(start, start := start + len(x))
        largest = x.abs().amax(1).float()
        torch.clamp(largest * (1 / _LARGEST), min=torch.finfo(torch.float32).tiny, out=out.scales[rows])
        out.values[rows] = _round(x, out.scales[rows])
    return None


def quantize_normed(x: Tensor, norm: Args, out: Fp8, normed: Tensor, *, fills_normed: bool) -> None:
    """`norm` has the settings of `rms_norm`, and `normed` the dtype that its result is rounded to."""
    if is_fused(normed) and x.shape[-1] <= CONSTANTS["Fp8Norm::kMaxWidth"]:
        inputs = {"x": aligned_rows(x), **norm, "weight": aligned(norm["weight"])}
        call_native("fp8_quantize_normed", inputs | out._asdict() | {"normed": normed, "fills_normed": fills_normed})
    else:
        call_native("rms_norm", {"x": x, **norm, "out": normed})
        quantize([normed], out)


def padded(tokens: int) -> int:
    return -(-tokens // _TOKEN_GRANULE) * _TOKEN_GRANULE


def _round(x: Tensor, scales: Tensor) -> Tensor:
    return (x * scales.reciprocal()[:, None]).clamp_(-_LARGEST, _LARGEST).to(_E4M3).view(torch.uint8)


def transpose(x: Tensor, scales: Tensor, length: int) -> Tensor:
    """Of the values that `quantize` gave with `scales`, padded to `length`. `x` is those values, or their source."""
    out = x.new_empty(x.shape[1], length, dtype=torch.uint8)
    if has_kernels(x):
        call_native("fp8_transpose", {"x": aligned(x), "scales": scales, "out": out})
    else:
        out[:, : len(x)] = (x if x.dtype == torch.uint8 else _round(x, scales)).T
        out[:, len(x) :] = 0
    return out


def quantize_columns(
    blocks: Sequence[Tensor], length: int, factors: Tensor | None = None, upright: Fp8 | None = None
) -> Fp8:
    """Of the blocks, one below the other and each row times its factor: the transpose, padded to `length`.

    It also fills `upright` as `quantize` would, without the factors.
    """
    out = Fp8.empty(blocks[0].shape[1], length, blocks[0].device)
    if has_kernels(blocks[0]):
        args = dict(zip_longest(_BLOCKS, map(aligned, blocks)))
        args |= {"factors": factors, "transposed_values": out.values, "transposed_scales": out.scales}
        call_native("fp8_quantize_columns", args | dict(zip_longest(Fp8._fields, upright or ())))
        return out
    x = blocks[0] if len(blocks) == 1 else torch.cat([each.float() for each in blocks])
    if upright is not None:
        quantize([x], upright)
    quantize([(x if factors is None else x * factors[:, None]).T], Fp8(out.values[:, : len(x)], out.scales))
    out.values[:, len(x) :] = 0
    return out


def quantize_gate_gradients(
    grad_activated: Tensor, gate_up: Tensor, gating: Args, factors: Tensor, activated_scales: Tensor
) -> tuple[Fp8, Fp8, Tensor]:
    """The gradient of `gate_up` in both layouts of `quantize_columns`, and the activation's `transpose`."""
    (count, width), length = gate_up.shape, padded(gate_up.shape[0])
    upright = Fp8.empty(count, width, gate_up.device)
    if is_fused(gate_up):
        columns = Fp8.empty(width, length, gate_up.device)
        activated = columns.values.new_empty(width // 2, length)
        args = {"grad_activated": grad_activated, "gate_up": aligned(gate_up), **gating}
        args |= {"factors": factors, "activated_scales": activated_scales, "activated": activated}
        args |= {"transposed_values": columns.values, "transposed_scales": columns.scales, **upright._asdict()}
        call_native("fp8_gate_backward", args)
        return columns, upright, activated
    gradient, activated = gate_up.new_empty(gate_up.shape), torch.empty_like(grad_activated)
    differentiate_gate(gate_up, gating, grad_activated, gradient, activated)
    columns = quantize_columns([gradient], length, factors, upright)
    return columns, upright, transpose(activated, activated_scales, length)


def multiply(left: Fp8, right: Fp8) -> Tensor:
    """`left @ right.T` in float32, without Arcweld's GEMM."""
    a, b = left.values, right.values
    if endangered_terms(a, b.T):
        a, b = (pad(each, (0, padded(each.shape[1]) - each.shape[1])) for each in (a, b))
    return _sum_products(a.view(_E4M3), b.view(_E4M3).T).mul_(left.scales[:, None]).mul_(right.scales)


def multiply_columns(left: Fp8, right: Tensor, out: Tensor) -> None:
    """`left @ right.T`, rounded once. Both are `padded` transposes, so cuBLAS endangers no term.

    `right` has no scales.
    """
    a, by_row, b = left.values.view(_E4M3), left.scales.unsqueeze(1), right.view(_E4M3).t()
    if out.dtype == torch.bfloat16 and has_kernels(a):  # The only result that every release has for scales by row.
        ones, is_fast = by_row.new_ones(1, b.shape[1]), b.shape[0] <= _MOST_FAST_TERMS
        torch._scaled_mm(a, b, by_row, ones, out_dtype=out.dtype, use_fast_accum=is_fast, out=out)
    else:
        torch.mul(_sum_products(a, b), by_row, out=out)


def _sum_products(a: Tensor, b: Tensor) -> Tensor:
    if not (has_kernels(a) and len(a)):
        return _exact_product(a, b)
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=len(b) <= _MOST_FAST_TERMS)


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    """float64 holds a sum of 2**17 terms exactly, so a row's bits don't depend on the order, or on the batch."""
    out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
    for rows, sums in zip(a.split(_EMULATED_BLOCK), out.split(_EMULATED_BLOCK), strict=True):
        terms = zip(rows.split(_EMULATED_BLOCK, 1), b.split(_EMULATED_BLOCK), strict=True)
        total = torch.zeros_like(sums, dtype=torch.float64)
        for left, right in terms:
            total.addmm_(left.double(), right.double())
        sums.copy_(total)
    return out
