"""The three products in FP8, on either tier. docs/fp8.md has the recipe.

An op gets its input twice: as `x`, and its rows quantised as `x8` and `x_scales`.
Each pass quantises the weights for itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arcweld._dense.adapters import with_adapters
from arcweld._dense.backward import WEIGHTS
from arcweld._dense.gradients import Upstream
from arcweld._dense.layers import Layers, Norm
from arcweld._dense.products import Product, cast_biases
from arcweld._dense.quantize import (
    Fp8,
    multiply,
    multiply_columns,
    padded,
    quantize,
    quantize_columns,
    quantize_normed,
    transpose,
)
from arcweld._dense.slots import NO_WEIGHTS, SLOTS, weights_of, widths
from arcweld._dense.tiers import as_rows, is_fused, optional_rows, split
from arcweld._layer.norm import rms_backward
from arcweld._library import Allocator, Args, Op, call_native, is_transformed

_VIEWS = frozenset(("ViewBackward0", "TransposeBackward0", "PermuteBackward0"))
_QUANTIZED: dict[str, Allocator] = {
    "x8": lambda args: args["x"].new_empty(_count_rows(args), args["x"].shape[-1], dtype=torch.uint8),
    "x_scales": lambda args: args["x"].new_empty(_count_rows(args), dtype=torch.float32),
}


def _count_rows(args: Args) -> int:
    return math.prod(args["x"].shape[:-1])


def _run_norm(args: Args) -> None:
    norm = {name: args[name] for name in Norm._fields}
    quantize_normed(args["x"], norm, _quantized_input(args), args["out"], fills_normed=args["fills_out"])


_quantize = Op(
    "fp8_quantize(Tensor x) -> (Tensor x8, Tensor x_scales)",
    results=_QUANTIZED,
    run=lambda args: quantize([args["x"]], _quantized_input(args)),
    is_constant=True,
)
_norm = Op(
    "rms_norm_fp8(Tensor x, Tensor? weight, float eps, bool zero_centered, ScalarType dtype, bool fills_out)"
    " -> (Tensor out, Tensor x8, Tensor x_scales)",
    results={"out": lambda args: args["x"].new_empty(*args["x"].shape, dtype=args["dtype"]), **_QUANTIZED},
    run=_run_norm,
    backward=rms_backward,
)


def normalize_and_quantize(dtype: torch.dtype, layers: Layers, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """Only an adapter reads the first result. Otherwise it is there for autograd, and its memory may be unwritten."""
    fills_out = is_transformed() or any(layer is not None and layer.lora is not None for layer in layers)
    settings = {"weight": norm.weight, "eps": norm.eps, "zero_centered": norm.zero_centered}
    return tuple(_norm.by_name({"x": x, **settings, "dtype": dtype, "fills_out": fills_out}).values())


def with_quantized_input(x: Tensor, layers: Layers, *quantized: Tensor) -> Args:
    """`quantized` is from the norm, if there was one."""
    if quantized:
        return with_adapters(x, layers) | {"x8": quantized[0], "x_scales": quantized[1]}
    return with_adapters(x, layers) | _quantize.by_name({"x": x})


def _quantized_input(args: Args) -> Fp8:
    return Fp8(args["x8"], args["x_scales"])


def _is_kept_by_attention(x: Tensor) -> bool:
    """Whether it is a view of a result that PyTorch's attention keeps, so that keeping it too costs nothing."""
    node = x.grad_fn
    while node is not None and node.name() in _VIEWS:
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("ScaledDotProduct")


def keep_quantized(args: Args) -> Args:
    """An adapter's `a` needs the input as it came, and a weight can then do with that and the scales."""
    trains_weight, trains_a = (
        any(args.get(name) is not None and args[name].requires_grad for name in names)
        for names in ([slot.weight for slot in SLOTS], [slot.a for slot in SLOTS])
    )
    keeps_x = trains_a or (trains_weight and _is_kept_by_attention(args["x"]))
    is_kept = {"x": keeps_x, "x8": trains_weight and not keeps_x, "x_scales": trains_weight}
    return {name: args[name] if is_kept[name] else None for name in is_kept} | {"dtype": args["x"].dtype}


def _scale_arguments(rows: Tensor, cols: Tensor, dtype: torch.dtype) -> Args:
    return {"row_scales": rows, "col_scales": cols, "is_float16": dtype == torch.float16}


@dataclass(kw_only=True)
class Fp8Product(Product):
    """`weights` are bytes, and `col_scales` are theirs, side by side. `x` gives only the dtype."""

    quantized: Fp8
    col_scales: Tensor

    @staticmethod
    def of(x: Tensor, args: Args) -> "Fp8Product":
        sizes = widths(args)
        quantize(weights_of(args), joined := Fp8.empty(sum(sizes), x.shape[-1], x.device))
        weights = list(split(joined.values, sizes))
        others = cast_biases(args, x.dtype, len(weights)), optional_rows(args["xa"]), args["lora_b"]
        return Fp8Product(x, weights, *others, quantized=_quantized_input(args), col_scales=joined.scales)

    def run_fused(self, function: str, args: Args) -> None:
        scales = _scale_arguments(self.quantized.scales, self.col_scales, self.x.dtype)
        super().run_fused(f"{function}_fp8", {"x": self.quantized.values} | scales | args)

    def run_composed(self, outs: Sequence[Tensor]) -> None:
        start = 0
        for weight, bias, out in zip(self.weights, self.biases, outs, strict=True):
            cols = slice(start, start := start + len(weight))
            lora_b = None if self.lora_b is None else self.lora_b[cols]
            layer = replace(self, weights=[weight], biases=[bias], lora_b=lora_b, col_scales=self.col_scales[cols])
            if layer.is_fused():
                layer.linear(out)
            else:
                sums = _sum_terms(self.quantized, Fp8(weight, layer.col_scales), self.xa, lora_b)
                out.copy_(sums if bias is None else sums.add_(bias))


def _sum_terms(left: Fp8, right: Fp8, lora_left: Tensor | None, lora_right: Tensor | None) -> Tensor:
    sums = multiply(left, right)
    if lora_left is not None and lora_right is not None:
        sums.addmm_(lora_left.float(), lora_right.float().T)
    return sums


class Fp8Upstream(Upstream):
    def _prepare(self) -> None:
        args, (count, width), device = self._args, self._rows.shape, self._rows.device
        upright = None
        if args["grad_x"] is not None:
            self._joined = quantize_columns(weights_of(args), width)
            self._upright = upright = Fp8.empty(count, width, device)
        if count and args["grad_weights"] is not None:
            # The tokens' scales of x move to this operand, since they differ along the sum.
            self._transposed = quantize_columns([self._rows], padded(count), args["x_scales"], upright)
        elif upright is not None:
            quantize([self._rows], upright)

    def is_fused(self) -> bool:
        return is_fused(self._rows)

    def run_fused(self, function: str, args: Args) -> None:
        lora_a = None if self._grad_xa is None else self._args["lora_a"].T.contiguous()
        operands = {"grad_out": self._upright.values, "grad_xa": self._grad_xa, "lora_a": lora_a}
        operands |= NO_WEIGHTS | {SLOTS[0].weight: self._joined.values}
        scales = _scale_arguments(self._upright.scales, self._joined.scales, self._rows.dtype)
        call_native(f"{function}_fp8", operands | scales | args)

    def input_gradient(self, out: Tensor) -> None:
        if self.is_fused():
            self.run_fused("linear_backward", {"grad_x": out})
        else:
            lora_a = None if self._grad_xa is None else self._args["lora_a"].T
            as_rows(out).copy_(_sum_terms(self._upright, self._joined, self._grad_xa, lora_a))

    def _weight_gradients(self, x: Tensor | None, joined: Tensor) -> None:
        args = self._args
        if not self._rows.shape[0]:
            joined.zero_()
            return
        right = transpose(args["x8"] if x is None else x, args["x_scales"], self._transposed.values.shape[1])
        by_values, by_scales = (WEIGHTS.pairs(each, joined, args) for each in self._transposed)
        for (values, out), (scales, _) in zip(by_values, by_scales, strict=True):
            multiply_columns(Fp8(values, scales), right, out)
