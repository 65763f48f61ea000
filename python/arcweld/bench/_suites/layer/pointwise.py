"""Activations, copy, fill and add."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import liger_peer, pytorch_peers


def activation_case(rows: int, cols: int, *, parts: dict[str, int], dtype: torch.dtype, device: torch.device) -> Case:
    """`parts` gives each input's width in outputs' widths. The backward pass must read the inputs again."""
    draw = partial(torch.randn, dtype=dtype, device=device)
    inputs = {name: draw(rows, count * cols, requires_grad=True) for name, count in parts.items()}
    upstream = draw(rows, cols)
    read, written = sum(tensor.nbytes for tensor in inputs.values()), upstream.nbytes
    return Case(
        inputs=inputs,
        upstream=upstream,
        forward=Work(read=read, written=written),
        forward_backward=Work(read=2 * read + written, written=written + read),
    )


def liger_gated_silu(gate: Tensor, up: Tensor) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_swiglu(gate, up)


def liger_merged_silu(gate: Tensor, in_place: bool = False) -> Any:
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(gate, in_place)


def variants(ours: Callable[..., Tensor], plain: Callable[..., Tensor], **options: Any) -> list[Variant]:
    return [Variant("arcweld", ours, **options), *pytorch_peers(plain, **options)]


def activation_suite(
    name: str, op: str, kind: str, parts: dict[str, int], shapes: Sequence[Sequence[int]], *peers: Variant
) -> Suite:
    ours, plain = (partial(getattr(module, op), kind=kind) for module in (arcweld, reference))
    return Suite(
        name,
        dims=["rows", "cols"],
        shapes=shapes,
        cpu_shapes=[(512, shapes[0][1])],
        case=partial(activation_case, parts=parts),
        reference=plain,
        variants=[*variants(ours, plain), *peers],
    )


gated_silu = activation_suite(
    "gated_silu",
    "gated_activation",
    "silu",
    {"gate": 1, "up": 1},
    [(8192, 4096), (8192, 14336), (8192, 8192), (4096, 28672)],
    liger_peer("liger", liger_gated_silu),
)
# With 3420 columns of 16 bits, the second half of each row is aligned to only 8 bytes.
gated_silu_merged = activation_suite(
    "gated_silu_merged",
    "gated_activation",
    "silu",
    {"gate": 2},
    [(8192, 14336), (8192, 3420)],
    liger_peer("liger", liger_merged_silu),
    liger_peer("liger-in-place", partial(liger_merged_silu, in_place=True)),
)
# The kind with the most arithmetic, over the fewest bytes.
gelu = activation_suite("gelu", "activation", "gelu", {"x": 1}, [(8192, 8192)])


def writing_case(elements: int, *, names: Sequence[str], dtype: torch.dtype, device: torch.device) -> Case:
    inputs = {name: torch.randn(elements, dtype=dtype, device=device) for name in (*names, "out")}
    size = inputs["out"].nbytes
    return Case(inputs=inputs, forward=Work(read=len(names) * size, written=size))


def own_output(out: Tensor, **_: Tensor) -> dict[str, Tensor]:
    """Among the inputs `out` is only a pattern, or the runner would restore it before each call."""
    return {"out": torch.empty_like(out)}


def writing_suite(name: str, op: str, names: Sequence[str], **options: float) -> Suite:
    ours, plain = (partial(getattr(module, op), **options) for module in (arcweld, reference))
    return Suite(
        name,
        dims=["elements"],
        shapes=[(1 << 20,), (1 << 24,), (1 << 28,)],
        cpu_shapes=[(1 << 20,), (1 << 24,)],
        case=partial(writing_case, names=names),
        reference=lambda **inputs: plain(**inputs | own_output(**inputs)),
        variants=variants(ours, plain, prepare=own_output),
    )


copy = writing_suite("copy", "copy_", ["x"])
fill = writing_suite("fill", "fill_", [], value=1.5)
add = writing_suite("add", "add", ["a", "b"])
