"""SiLU-mul to NVFP4."""

import dataclasses
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import pytorch_peers


def make_case(rows: int, cols: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    gate, up = (torch.randn(rows, cols, device=device).to(dtype) for _ in range(2))
    written = rows * cols // 2 + arcweld.nvfp4_scale_bytes(rows, cols)
    return Case(inputs={"gate": gate, "up": up}, forward=Work(read=gate.nbytes + up.nbytes, written=written))


def round_trip(gate: Tensor, up: Tensor) -> Tensor:
    """The two roundings give different bytes, so results are decoded, and the truth is the product itself."""
    if gate.dtype == torch.float64:
        return functional.silu(gate) * up
    return reference.nvfp4_dequantize(*reference.silu_mul_nvfp4(gate, up))


def decode(results: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"product": reference.nvfp4_dequantize(*results.values())}


def ours(name: str, *, is_flashrt: bool, is_merged: bool) -> Variant:
    def prepare(gate: Tensor, up: Tensor) -> dict[str, Tensor | None]:
        if is_flashrt:
            gate, up = gate.bfloat16(), up.bfloat16()
        return {"gate": torch.cat([gate, up], -1), "up": None} if is_merged else {"gate": gate, "up": up}

    forward = partial(arcweld.silu_mul_nvfp4, rounding="flashrt" if is_flashrt else "nearest")
    return Variant(name, forward, prepare=prepare, postprocess=decode)


OURS = [
    ours("arcweld", is_flashrt=False, is_merged=False),
    ours("arcweld-merged", is_flashrt=False, is_merged=True),
    ours("arcweld-flashrt", is_flashrt=True, is_merged=False),
    ours("arcweld-flashrt-merged", is_flashrt=True, is_merged=True),
]

silu_mul_nvfp4 = Suite(
    "silu_mul_nvfp4",
    dims=["rows", "cols"],
    shapes=[(1, 4096), (8, 12288), (32, 12288), (256, 12288), (1024, 4096), (2520, 12288)],
    cpu_shapes=[(32, 12288), (256, 12288)],
    case=make_case,
    reference=round_trip,
    outputs=["product"],
    variants=[
        *OURS,
        *pytorch_peers(reference.silu_mul_nvfp4, postprocess=decode),
    ],
)

# Without the peers: compiling for each of these shapes would take longer than all the timing.
silu_mul_nvfp4_grid = dataclasses.replace(
    silu_mul_nvfp4,
    name="silu_mul_nvfp4_grid",
    shapes=sorted(
        [
            *product((1, 4, 8, 16, 32), (4096, 8192, 12288, 16384)),
            (2, 4096),
            *product((64, 128, 256, 1024, 2520), (4096, 8192, 12288)),
        ]
    ),
    cpu_shapes=[(1, 4096), (8, 4096), (64, 4096)],
    variants=OURS,
)
