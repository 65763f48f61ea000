"""Packs the adapters of layers that share an input, so that they add one short term to the layers' own product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from arcweld._dense.layers import Linear
from arcweld._dense.products import Product
from arcweld._dense.slots import NO_ADAPTERS, NO_WEIGHTS, SLOTS, blocks, layer_arguments, layers_schema, total_width
from arcweld._dense.tiers import aligned_rows, is_fused
from arcweld._library import Args, Op, call_native

# A whole step of the fused product. TMA is slow to fill the rest of one with zeros.
_RANK_GRANULE = 64


def with_adapters(x: Tensor, layers: Sequence[Linear | None]) -> Args:
    """The arguments of `layers_schema` and `PACKED_SCHEMA`. The op that takes them has the adapters' gradients."""
    args = layer_arguments(layers)
    for layer in layers:
        if layer is not None and layer.lora is not None:
            return args | _pack[len(layers)].by_name({"x": x, **args})
    return args | NO_ADAPTERS


def padded_rank(x: Tensor, rank: int) -> int:
    granule = _RANK_GRANULE if x.is_cuda and x.itemsize == 2 else 1
    return max(1, (rank + granule - 1) // granule) * granule


def _packed_rank(args: Args) -> int:
    return padded_rank(args["x"], sum([a.shape[0] for slot in SLOTS if (a := args.get(slot.a)) is not None]))


def _run(args: Args) -> None:
    x, lora_a, lora_b = args["x"], args["lora_a"], args["lora_b"]
    if is_fused(x, lora_a, lora_b):
        return call_native("pack_adapters", {"lora_a": lora_a, **NO_WEIGHTS, **args, "x": aligned_rows(x)})
    with torch.no_grad():
        lora_a.zero_()
        lora_b.zero_()
        for slot, rows, ranks in blocks(args):
            if args[slot.a] is not None:
                lora_a[ranks].copy_(args[slot.a])
                lora_b[rows, ranks].copy_(args[slot.b].float() * args[slot.scale])
        return Product(x, [lora_a], [None]).linear(args["xa"])


_pack = {
    count: Op(
        f"pack_adapters{count}(Tensor x, {layers_schema(count)}) -> (Tensor xa, Tensor lora_a, Tensor lora_b)",
        results={
            "xa": lambda args: args["x"].new_empty(*args["x"].shape[:-1], _packed_rank(args)),
            "lora_a": lambda args: args["x"].new_empty(args["xa"].shape[-1], args["x"].shape[-1]),
            "lora_b": lambda args: args["x"].new_empty(total_width(args), args["xa"].shape[-1]),
        },
        run=_run,
        is_constant=True,
    )
    for count in (1, 2, 3)
}
