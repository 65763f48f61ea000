"""The backward products of layers that share an input, on either tier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from arcweld._cublas import multiply
from arcweld._dense.adapter_gradients import AdapterGradients
from arcweld._dense.products import cast_weights
from arcweld._dense.slots import (
    GRAD_BIASES,
    GRAD_WEIGHTS,
    NO_WEIGHTS,
    PACKED_SCHEMA,
    SLOTS,
    layers_schema,
    parameter_names,
    widths,
)
from arcweld._dense.tiers import aligned, as_rows, cast, is_fused, split
from arcweld._library import Args, call_native


def backward_schema(name: str, count: int, arguments: str, *others: str) -> str:
    """Of an op with `count` layers, that also differentiates `x` and `others`. `dtype` is the products'."""
    inputs = ("x", *parameter_names(count), *others)
    wants = ", ".join(f"bool wants_grad_{each}" for each in inputs)
    gradients = ", ".join(f"Tensor? grad_{each}" for each in inputs)
    layers = f"{layers_schema(count)}, {PACKED_SCHEMA}"
    return f"{name}_backward({arguments}, Tensor? x, ScalarType dtype, {layers}, {wants}) -> ({gradients})"


def keep_input(args: Args) -> Args:
    """Only a weight or an adapter's `a` needs it, and only if it is trained."""
    parameters = (args.get(name) for slot in SLOTS for name in (slot.weight, slot.a))
    is_needed = any(each is not None and each.requires_grad for each in parameters)
    return {"x": args["x"] if is_needed else None, "dtype": args["x"].dtype}


def allocate_grad_x(args: Args) -> Tensor:
    grad_out: Tensor = args["grad_out"]
    return grad_out.new_empty(*grad_out.shape[:-1], args["weight0"].shape[1], dtype=args["dtype"])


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
        """A single term has nothing to fuse, and stays on cuBLAS."""
        if (len(self._weights) > 1 or self._grad_xa is not None) and self.is_fused():
            return self.run_fused("linear_backward", {"grad_x": out})
        parts = self._rows.split(widths(self._args), 1) if len(self._weights) > 1 else [self._rows]
        terms = list(zip(parts, self._weights, strict=True))
        if self._grad_xa is not None:
            terms.append((self._grad_xa, self._args["lora_a"]))
        for index, (left, right) in enumerate(terms):
            multiply(left, right, out, out if index else None)
        return None

    def parameter_gradients(self, x: Tensor | None) -> None:
        """Fills those that the arguments hold."""
        if (outs := self._wanted(GRAD_WEIGHTS)) is not None:
            self._weight_gradients(x, outs)
        if (outs := self._wanted(GRAD_BIASES)) is not None:
            for part, out in zip(self._rows.split(widths(self._args), 1), outs, strict=True):
                if out is not None:
                    torch.sum(part, 0, dtype=out.dtype, out=out)
        if self._adapters is not None and x is not None:
            self._adapters.fill_a(x)

    def _wanted(self, names: Sequence[str]) -> list[Tensor | None] | None:
        """A gradient or None for each layer, unless none is wanted."""
        for name in names:
            if self._args.get(name) is not None:
                return [self._args[each] for each in names[: len(widths(self._args))]]
        return None

    def _weight_gradients(self, x: Tensor | None, outs: list[Tensor | None]) -> None:
        for part, out in zip(split(self._rows.t(), widths(self._args)), outs, strict=True):
            if out is not None and x is not None:
                multiply(part, x, out)
