"""The layers that share an input, as an op's arguments: `weight0`, `bias0`, `a0`, `b0`, `scale0`, `weight1` and so on.

Their adapters also come packed, as one adapter of all the layers side by side: `lora_a` `[R, K]`, the block-diagonal
and scaled `lora_b` `[N, R]`, and `xa`, which is `x @ lora_a.T`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from arcweld._dense.layers import Linear
from arcweld._library import Args


class Slot(NamedTuple):
    weight: str
    bias: str
    a: str
    b: str
    scale: str


SLOTS = tuple(Slot(*(f"{field}{index}" for field in Slot._fields)) for index in range(3))
PACKED_SCHEMA = "Tensor? xa, Tensor? lora_a, Tensor? lora_b"
NO_ADAPTERS: Args = {"xa": None, "lora_a": None, "lora_b": None}
# C++ reads every slot's weight, and the rest of those that have one.
NO_WEIGHTS: Args = {slot.weight: None for slot in SLOTS}


def layers_schema(count: int) -> str:
    return ", ".join(
        f"Tensor? {slot.weight}, Tensor? {slot.bias}, Tensor? {slot.a}, Tensor? {slot.b}, float {slot.scale}"
        for slot in SLOTS[:count]
    )


def parameter_names(count: int) -> list[str]:
    return [name for slot in SLOTS[:count] for name in slot[:-1]]


def layer_arguments(layers: Sequence[Linear | None]) -> Args:
    args: Args = {}
    for index, layer in enumerate(layers):
        slot = SLOTS[index]
        args[slot.weight], args[slot.bias], lora = (None, None, None) if layer is None else layer
        args[slot.a], args[slot.b], args[slot.scale] = (None, None, 0.0) if lora is None else lora
    return args


def blocks(args: Args) -> Iterator[tuple[Slot, slice, slice]]:
    """Each layer that is there, with its share of N and of R."""
    row = rank = 0
    for slot in SLOTS:
        weight: Tensor | None = args.get(slot.weight)
        if weight is None:
            return
        row_end, rank_end = row + weight.shape[0], rank + (0 if args[slot.a] is None else args[slot.a].shape[0])
        yield slot, slice(row, row_end), slice(rank, rank_end)
        row, rank = row_end, rank_end


def weights_of(args: Args) -> list[Tensor]:
    return [weight for name in NO_WEIGHTS if (weight := args.get(name)) is not None]


def widths(args: Args) -> list[int]:
    return [weight.shape[0] for name in NO_WEIGHTS if (weight := args.get(name)) is not None]


def total_width(args: Args) -> int:
    return sum(widths(args))
