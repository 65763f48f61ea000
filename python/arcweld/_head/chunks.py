"""Gradients that forward makes ahead of time, a chunk of tokens at a time, for an upstream gradient of 1.

A chunk keeps its logits from its forward to its backward, so none is recomputed, and memory doesn't grow with N * V.
The gradients stay in float32 until the real upstream gradient has scaled them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from arcweld._library import Allocator, Args, call_native

# What `recompute=None` may spend on logits, beside the weight's gradient in float32.
BUDGET = 3 << 29
ROW_TILE = 256

_NAMES = ("hidden", "weight", "bias")
UNIT_SCHEMA = ", ".join(f"Tensor? unit_{name}" for name in _NAMES)
# `chunk` is the most tokens in one, or 0 for a call that makes no gradient ahead of time.
CHUNK_SCHEMA = "SymInt chunk, " + ", ".join(f"bool wants_unit_{name}" for name in _NAMES)


def _float32_like(name: str) -> Allocator:
    return lambda args: args[name].new_empty(args[name].shape, dtype=torch.float32)


UNIT_ALLOCATORS = {f"unit_{name}": _float32_like(name) for name in _NAMES}
NO_CHUNKS: Args = {"chunk": 0} | {f"wants_unit_{name}": False for name in _NAMES}


def chunk_arguments(most_tokens: int, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Args:
    """Those of `CHUNK_SCHEMA`. Every rank of a shard must have the same `most_tokens`."""
    tensors = zip(_NAMES, (hidden, weight, bias), strict=True)
    wanted = {f"wants_unit_{name}": tensor is not None and tensor.requires_grad for name, tensor in tensors}
    return wanted | {"chunk": max(most_tokens, 1)}


def as_unit_gradients(args: Args) -> Args:
    """Has a backward call overwrite the unit gradients."""
    return args | {f"grad_{name}": args[f"unit_{name}"] for name in _NAMES} | {"accumulate": False}


def run_in_chunks(
    args: Args, live: Tensor, *, inputs: Sequence[str], results: Sequence[str], both_passes: Callable[[Args], None]
) -> None:
    """Calls `both_passes` with each chunk's part of the named arguments, which start with the shape of `live`.

    Live tokens go first, so that the fewest chunks have to add to the weight's gradient.
    """
    order = live.logical_not().flatten().argsort(stable=True)
    rows = {name: _by_token(args[name], live) for name in (*inputs, *results, "unit_hidden") if args[name] is not None}
    written = [name for name in rows if name not in inputs]
    for index, tokens in enumerate(order.split(_even_size(len(order), args["chunk"]))):
        part = {name: rows[name].index_select(0, tokens) for name in inputs if name in rows}
        part |= {name: rows[name].new_empty((len(tokens), *rows[name].shape[1:])) for name in written}
        both_passes(as_unit_gradients(args | part) | {"accumulate": index > 0})
        for name in written:
            rows[name].index_copy_(0, tokens, part[name])


def _by_token(tensor: Tensor, live: Tensor) -> Tensor:
    return tensor.reshape(live.numel(), *tensor.shape[live.ndim :])


def _even_size(tokens: int, most: int) -> int:
    step = ROW_TILE if most >= ROW_TILE else 1
    chunks = -(-tokens // (most // step * step))
    return -(-tokens // (chunks * step)) * step


def scale_unit_gradients(args: Args, upstream: Tensor) -> None:
    """Fills backward's results. `upstream` is one number or, for the hidden states alone, one for each token."""
    for name in _NAMES:
        if (gradient := args[f"grad_{name}"]) is not None:
            unit = args[f"unit_{name}"]
            call_native(
                "scale_gradient", {"unit": unit, "upstream": upstream.expand(unit.shape[:-1]), "gradient": gradient}
            )
