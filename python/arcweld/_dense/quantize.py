"""Matrices in E4M3: by Hopper's kernels, and elsewhere by the same arithmetic in PyTorch, to the bit."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from arcweld._cublas import endangered_terms
from arcweld._dense.gates import differentiate_gate
from arcweld._dense.tiers import aligned, has_kernels, is_fused
from arcweld._library import CONSTANTS, Args, call_native

GRANULE = 16  # Of every width.
_TOKEN_GRANULE = 128  # A transposed copy's rows are whole cache lines, and whole k-steps.
_E4M3 = torch.float8_e4m3fn
_LARGEST = 448
# Left to themselves, tensor cores sum FP8 in about 14 bits, and a longer sum would begin to drop its terms.
_MOST_FAST_TERMS = 2**14
_EMULATED_BLOCK = 2**13


class Fp8(NamedTuple):
    """`values` has the bytes, and `scales` one for each of its rows."""

    values: Tensor
    scales: Tensor

    @staticmethod
    def empty(rows: int, cols: int, device: torch.device) -> "Fp8":
        values = torch.empty((rows, cols), dtype=torch.uint8, device=device)
        return Fp8(values, values.new_empty(rows, dtype=torch.float32))

    def part(self, rows: slice) -> "Fp8":
        return Fp8(self.values[rows], self.scales[rows])


def quantize(x: Tensor, out: Fp8) -> None:
    if has_kernels(x):
        return call_native("fp8_quantize", {"x": aligned(x), "values": out.values, "scales": out.scales})
    largest = x.abs().amax(1).float()
    torch.clamp(largest * (1 / _LARGEST), min=torch.finfo(torch.float32).tiny, out=out.scales)
    out.values.copy_(_round(x, out.scales))
    return None


def quantize_normed(x: Tensor, norm: Args, out: Fp8, normed: Tensor, *, fills_normed: bool) -> None:
    """`norm` has the settings of `rms_norm`, and `normed` the dtype that its result is rounded to."""
    if is_fused(normed) and x.shape[1] <= CONSTANTS["Fp8Norm::kMaxWidth"]:
        inputs = {"x": aligned(x), **norm, "weight": aligned(norm["weight"])}
        call_native("fp8_quantize_normed", inputs | out._asdict() | {"normed": normed, "fills_normed": fills_normed})
    else:
        call_native("rms_norm", {"x": x, **norm, "out": normed})
        quantize(normed, out)


def padded(tokens: int) -> int:
    return -(-tokens // _TOKEN_GRANULE) * _TOKEN_GRANULE


def _round(x: Tensor, scales: Tensor) -> Tensor:
    return (x * scales.reciprocal()[:, None]).clamp_(-_LARGEST, _LARGEST).to(_E4M3).view(torch.uint8)


def transpose(x: Tensor, scales: Tensor, length: int) -> Tensor:
    """Of the values that `quantize` gave with `scales`, padded to `length`. `x` is those values, or their source."""
    out = x.new_empty((x.shape[1], length), dtype=torch.uint8)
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
        args = dict(zip_longest(("block0", "block1", "block2"), map(aligned, blocks)))
        args |= {"factors": factors, "transposed_values": out.values, "transposed_scales": out.scales}
        call_native("fp8_quantize_columns", args | dict(zip_longest(Fp8._fields, upright or ())))
        return out
    x = blocks[0] if len(blocks) == 1 else torch.cat([each.float() for each in blocks])
    if upright is not None:
        quantize(x, upright)
    quantize((x if factors is None else x * factors[:, None]).T, Fp8(out.values[:, : len(x)], out.scales))
    out.values[:, len(x) :] = 0
    return out


def quantize_gate_gradients(
    grad_activated: Tensor, gate_up: Tensor, gating: Args, factors: Tensor, activated_scales: Tensor
) -> tuple[Fp8, Fp8, Tensor]:
    """The gradient of `gate_up` in both layouts of `quantize_columns`, and the activation's `transpose`."""
    (count, width), length = gate_up.shape, padded(len(gate_up))
    upright = Fp8.empty(count, width, gate_up.device)
    if is_fused(gate_up):
        columns = Fp8.empty(width, length, gate_up.device)
        activated = columns.values.new_empty((width // 2, length))
        args = {"grad_activated": grad_activated, "gate_up": aligned(gate_up), **gating}
        args |= {"factors": factors, "activated_scales": activated_scales, "activated": activated}
        args |= {"transposed_values": columns.values, "transposed_scales": columns.scales, **upright._asdict()}
        call_native("fp8_gate_backward", args)
        return columns, upright, activated
    gradient, activated = gate_up.new_empty(gate_up.shape), torch.empty_like(grad_activated)
    differentiate_gate(gate_up, gating, grad_activated, gradient, activated)
    columns = quantize_columns([gradient], length, factors, upright)
    return columns, upright, transpose(activated, activated_scales, length)


def multiply(left: Fp8, right: Tensor, right_scales: Tensor | None, out: Tensor) -> Tensor:
    """`left @ right.T`, without Arcweld's GEMM. It rounds once, to the dtype of `out`."""
    values = left.values
    if endangered_terms(values, right.T):
        values, right = (pad(each, (0, padded(each.shape[1]) - each.shape[1])) for each in (values, right))
    a, b, scales = values.view(_E4M3), right.view(_E4M3).T, left.scales[:, None]
    is_fast = len(b) <= _MOST_FAST_TERMS
    if not (has_kernels(a) and len(a)):
        sums = _exact_product(a, b)
    elif out.dtype == torch.bfloat16:  # The only result that every release has for scales by row.
        cols = scales.new_ones(len(right)) if right_scales is None else right_scales
        return torch._scaled_mm(a, b, scales, cols[None], out_dtype=out.dtype, use_fast_accum=is_fast, out=out)
    else:
        one = scales.new_ones(())
        sums = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=is_fast)
    if right_scales is None:
        return torch.mul(sums, scales, out=out)
    return torch.mul(sums.mul_(scales), right_scales, out=out)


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
