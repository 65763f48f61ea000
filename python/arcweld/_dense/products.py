"""The forward product of layers that share an input, on either tier."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from arcweld._cublas import multiply
from arcweld._dense.slots import NO_WEIGHTS, SLOTS, weights_of
from arcweld._dense.tiers import aligned, aligned_rows, as_rows, cast, is_fused, optional_rows
from arcweld._library import Args, call_native


def cast_weights(args: Args, dtype: torch.dtype) -> list[Tensor]:
    """Under autocast, each pass casts them for itself, so that no copy is kept."""
    return [cast(weight, dtype) for weight in weights_of(args)]


def cast_biases(args: Args, dtype: torch.dtype, count: int) -> list[Tensor | None]:
    return [None if (bias := args[slot.bias]) is None else cast(bias, dtype) for slot in SLOTS[:count]]


@dataclass
class Product:
    """`x @ weights.T + biases + xa @ lora_b.T`, with the layers side by side. All have one dtype.

    `x`, `xa` and the results of `linear` may have any leading dimensions.
    """

    x: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]
    xa: Tensor | None = None
    lora_b: Tensor | None = None

    @staticmethod
    def of(x: Tensor, args: Args) -> "Product":
        weights = cast_weights(args, x.dtype)
        biases = cast_biases(args, x.dtype, len(weights))
        return Product(x, weights, biases, args["xa"], args["lora_b"])

    def is_fused(self) -> bool:
        return is_fused(self.x, *self.weights)

    def run_fused(self, function: str, args: Args) -> None:
        """`args` are those of its epilogue."""
        operands = {"x": aligned_rows(self.x), "xa": aligned_rows(self.xa), "lora_b": aligned(self.lora_b)}
        operands |= NO_WEIGHTS
        for slot, weight, bias in zip(SLOTS, self.weights, self.biases, strict=False):
            operands[slot.weight], operands[slot.bias] = weight, aligned(bias)
        call_native(function, operands | args)

    def run_composed(self, outs: Sequence[Tensor]) -> None:
        """One matrix for each layer."""
        x, xa, start = as_rows(self.x), optional_rows(self.xa), 0
        for weight, bias, out in zip(self.weights, self.biases, outs, strict=True):
            multiply(x, weight.T, out, bias)
            if xa is not None and self.lora_b is not None:
                multiply(xa, self.lora_b[start : start + len(weight)].T, out, out)
            start += len(weight)

    def linear(self, out: Tensor, residual: Tensor | None = None) -> None:
        """For a single layer."""
        if self.is_fused():
            return self.run_fused("linear", {"residual": aligned_rows(residual), "out": out})
        product = out if out.dtype == self.x.dtype else self.x.new_empty(out.shape)
        self.run_composed([as_rows(product)])
        if residual is not None:
            torch.add(product, residual, out=out)
        return None
