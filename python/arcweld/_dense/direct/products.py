"""Both passes of layers that share an input.

A node keeps for them their input, each layer's weight, bias, `a` and `b`, and then `xa`, `lora_a` and `lora_b`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arcweld._cublas import multiply
from arcweld._dense.adapter_gradients import ADAPTER_NAMES
from arcweld._dense.adapters import padded_rank
from arcweld._dense.layers import Linear, Lora
from arcweld._dense.slots import SLOTS
from arcweld._dense.tiers import aligned, as_rows, cast, split
from arcweld._library import NativeFunction

OPERANDS = ("x", "xa", "lora_b", *(name for slot in SLOTS for name in (slot.weight, slot.bias)))
UPSTREAM = ("grad_out", "grad_xa", "lora_a", *(slot.weight for slot in SLOTS))
# Where a layer's parameters stand among its own.
_WEIGHT, _BIAS, _A, _B, PER_LAYER = range(5)
PACKED = 3  # The tensors of the packed adapters.

_ADAPTERS = ("layers", *(name for names in ADAPTER_NAMES for name in names))
_UNPACKED = tuple(name for slot in SLOTS for name in (slot.weight, slot.a, slot.b, slot.scale))
_pack = NativeFunction("pack_adapters", ("x", "xa", "lora_a", "lora_b", *_UNPACKED))
_adapters_backward_b = NativeFunction("adapters_backward_b", ("grad_out", "xa", "lora_b", "grad_xa", *_ADAPTERS))
_adapters_backward_a = NativeFunction("adapters_backward_a", ("x", "grad_xa", *_ADAPTERS))
_linear_backward = NativeFunction("linear_backward", (*UPSTREAM, "grad_x"))


def operands_of(x: Tensor, layers: Sequence[Linear]) -> tuple[list[Any], tuple[Tensor | None, ...]]:
    """The values of `OPERANDS`, and the packed adapters."""
    dtype, rank = x.dtype, 0
    operands: list[Any] = [x, None, None]
    for weight, bias, lora in layers:
        operands += _cast(weight, dtype), None if bias is None else _cast(bias, dtype)
        rank += 0 if lora is None else lora.a.shape[0]
    operands += [None] * (len(OPERANDS) - len(operands))
    if not rank:
        return operands, (None,) * PACKED

    width, rank = 0, padded_rank(x, rank)
    unpacked: list[Any] = []
    for weight, _, lora in layers:
        width += weight.shape[0]
        unpacked += weight, *(lora or (None, None, None))
    *rows, depth = x.shape
    packed = x.new_empty(*rows, rank), x.new_empty(rank, depth), x.new_empty(width, rank)
    _pack(x, *packed, *unpacked, *[None] * (len(_UNPACKED) - len(unpacked)))
    operands[1:3] = packed[::2]
    return operands, packed


def _cast(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return parameter if parameter.dtype == dtype else parameter.detach().to(dtype)


def scales_of(layers: Sequence[Linear]) -> list[float]:
    return [0.0 if lora is None else lora.scale for _, _, lora in layers]


def layers_of(parameters: Sequence[Any], scales: Sequence[float]) -> list[Linear]:
    fields = (parameters[place::PER_LAYER] for place in range(PER_LAYER))
    return [
        Linear(weight, bias, None if a is None else Lora(a, b, scale))
        for weight, bias, a, b, scale in zip(*fields, scales, strict=True)
    ]


class Differentiation:
    """From the gradient of the layers' results, side by side. `needs` has a flag for each of their parameters."""

    def __init__(
        self, grad_out: Tensor, dtype: torch.dtype, kept: Sequence[Any], scales: Sequence[float], needs: Sequence[bool]
    ) -> None:
        _, *self._parameters, xa, self._lora_a, lora_b = kept
        self._rows: Any = aligned(cast(as_rows(grad_out), dtype))
        self._scales, self._needs, self._weights = scales, needs, self._parameters[::PER_LAYER]
        self._gradients: list[Tensor | None] = [None] * len(needs)
        self._grad_xa = None
        if xa is not None:
            self._grad_xa = torch.empty_like(xa := as_rows(xa))
            _adapters_backward_b(self._rows, xa, lora_b, self._grad_xa, *self._allocate_adapters(_B))

    def operands(self) -> list[Any]:
        """The values of `UPSTREAM`."""
        dtype, absent = self._rows.dtype, [None] * (len(SLOTS) - len(self._weights))
        return [self._rows, self._grad_xa, self._lora_a, *[cast(each, dtype) for each in self._weights], *absent]

    def input_gradient(self, shape: torch.Size) -> Tensor:
        """A single term has nothing to fuse, and stays on cuBLAS."""
        out: Tensor = self._rows.new_empty(*shape)
        if len(self._weights) > 1 or self._grad_xa is not None:
            _linear_backward(*self.operands(), out)
        else:
            multiply(self._rows, cast(self._weights[0], out.dtype), as_rows(out))
        return out

    def needs_input(self) -> bool:
        return any(self._needs[::2])

    def parameter_gradients(self, x: Any) -> list[Tensor | None]:
        """`x` may be None unless it `needs_input`."""
        needs, gradients, rows = self._needs, self._gradients, self._rows
        x = None if x is None else as_rows(x)
        if needs[_WEIGHT] or needs[_BIAS]:
            columns, widths = rows.t(), [weight.shape[0] for weight in self._weights]
            if needs[_WEIGHT]:
                joined = self._weights[0].new_empty(rows.shape[1], x.shape[1])
                gradients[_WEIGHT::PER_LAYER] = split(multiply(columns, x, joined), widths)
            if needs[_BIAS]:
                joined = self._parameters[_BIAS].new_empty(rows.shape[1])
                gradients[_BIAS::PER_LAYER] = split(torch.sum(columns, 1, dtype=joined.dtype, out=joined), widths)
        if any(needs[_A::PER_LAYER]):
            _adapters_backward_a(x, self._grad_xa, *self._allocate_adapters(_A))
        return gradients

    def _allocate_adapters(self, place: int) -> list[Any]:
        """The values of `_ADAPTERS`, with the gradient of each `a` or each `b`."""
        values: list[Any] = [len(self._scales)]
        for layer, scale in enumerate(self._scales):
            start = layer * PER_LAYER
            weight, a, index = self._parameters[start + _WEIGHT], self._parameters[start + _A], start + place
            if self._needs[index]:
                self._gradients[index] = torch.empty_like(self._parameters[index])
            values += weight.shape[0], 0 if a is None else a.shape[0], scale, self._gradients[index]
        return values + [None] * (len(_ADAPTERS) - len(values))
