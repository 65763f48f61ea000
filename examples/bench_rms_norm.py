"""Benchmark your own kernel: `arcweld bench examples/bench_rms_norm.py`."""

import torch
from torch import Tensor

from arcweld.bench import Case, Suite, Variant, Work

EPS = 1e-6


def make_case(rows: int, width: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    x = torch.randn(rows, width, dtype=dtype, device=device, requires_grad=True)
    weight = torch.randn(width, dtype=dtype, device=device, requires_grad=True)
    return Case(
        inputs={"x": x, "weight": weight},
        upstream=torch.randn_like(x),
        forward=Work(read=x.nbytes + weight.nbytes, written=x.nbytes),
        forward_backward=Work(read=3 * x.nbytes + 2 * weight.nbytes, written=2 * x.nbytes + weight.nbytes),
    )


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight


def my_kernel(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)


suite = Suite(
    "my_rms_norm",
    dims=["rows", "width"],
    shapes=[(128, 4096), (2048, 4096), (8192, 4096)],
    cpu_shapes=[(128, 1024), (1024, 1024)],
    case=make_case,
    reference=reference,
    variants=[Variant("mine", my_kernel), Variant("compile", reference, compile=True, peer=True)],
)
