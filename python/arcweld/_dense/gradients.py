"""The backward products of layers that share an input, on either tier."""

import torch
from torch import Tensor

from arcweld._cublas import multiply
from arcweld._dense.adapter_gradients import AdapterGradients
from arcweld._dense.backward import BIASES, WEIGHTS
from arcweld._dense.products import cast_weights
from arcweld._dense.slots import NO_WEIGHTS, widths
from arcweld._dense.tiers import aligned, as_rows, cast, is_fused
from arcweld._library import Args, call_native


class Upstream:
    """The gradient of the layers' results, side by side, and what follows from it."""

    def __init__(self, grad_out: Tensor, args: Args) -> None:
        self._args = args
        self._rows = cast(as_rows(grad_out), args["dtype"])
        self._adapters = None if args["lora_b"] is None else AdapterGradients(self._rows, args)
        self._grad_xa = None if self._adapters is None else self._adapters.grad_xa
        self._prepare()

    def _prepare(self) -> None:
        args = self._args
        self._weights = cast_weights(args, self._rows.dtype) if args["grad_x"] is not None else []

    def is_fused(self) -> bool:
        return is_fused(self._rows, *self._weights)

    def run_fused(self, function: str, args: Args) -> None:
        """The input's gradient, for the epilogue that takes `args`."""
        operands = {"grad_out": aligned(self._rows), "grad_xa": self._grad_xa, "lora_a": aligned(self._args["lora_a"])}
        weights = NO_WEIGHTS | dict(zip(NO_WEIGHTS, self._weights, strict=False))
        call_native(function, operands | weights | args)

    def input_gradient(self, out: Tensor) -> None:
        """A single term has nothing to fuse, and stays on cuBLAS. `out` is contiguous, of any rank."""
        if (len(self._weights) > 1 or self._grad_xa is not None) and self.is_fused():
            return self.run_fused("linear_backward", {"grad_x": out})
        out = as_rows(out)
        parts = self._rows.split(widths(self._args), 1) if len(self._weights) > 1 else [self._rows]
        terms = list(zip(parts, self._weights, strict=True))
        if self._grad_xa is not None:
            terms.append((self._grad_xa, self._args["lora_a"]))
        for index, (left, right) in enumerate(terms):
            multiply(left, right, out, out if index else None)
        return None

    def parameter_gradients(self, x: Tensor | None) -> None:
        """Fills those that the arguments hold."""
        args = self._args
        if args["grad_weights"] is not None:
            self._weight_gradients(x, args["grad_weights"])
        if args["grad_biases"] is not None:
            for part, out in BIASES.pairs(self._rows.t(), args["grad_biases"], args):
                torch.sum(part, 1, dtype=out.dtype, out=out)
        if self._adapters is not None and x is not None:
            self._adapters.fill_a(x)

    def _weight_gradients(self, x: Tensor | None, joined: Tensor) -> None:
        assert x is not None
        for part, out in WEIGHTS.pairs(self._rows.t(), joined, self._args):
            multiply(part, x, out)
