"""The norms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import gpu_peer, liger_peer, pytorch_peers

RMS_EPS, LAYER_EPS = 1e-6, 1e-5
SHAPES = [(32768, 1024), (8192, 4096), (2048, 16384), (8192, 1024), (2048, 8192), (512, 16384)]


def make_case(
    streams: Sequence[str],
    parameters: Sequence[str],
    rows: int,
    width: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> Case:
    """There are as many outputs as streams. Backward reads one stream, and writes one gradient that serves them all."""
    normal = partial(torch.randn, dtype=dtype, device=device)
    inputs = {name: normal(rows, width) for name in streams} | {name: normal(width) for name in parameters}
    stream, weight = inputs["x"].nbytes, inputs["weight"].nbytes
    forward = Work(read=len(streams) * stream + len(parameters) * weight, written=len(streams) * stream)
    return Case(
        inputs={name: tensor.requires_grad_() for name, tensor in inputs.items()},
        upstream=[normal(rows, width) for _ in streams],
        forward=forward,
        forward_backward=Work(
            read=forward.read + (len(streams) + 1) * stream + weight,
            written=forward.written + stream + len(parameters) * weight,
        ),
    )


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, RMS_EPS)


def eager_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return eager_rms_norm(summed, weight), summed


def eager_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, LAYER_EPS)


def liger_rms_norm(x: Tensor, weight: Tensor, in_place: bool = False) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_rms_norm(x, weight, RMS_EPS, in_place=in_place)


def liger_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, in_place: bool = False) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_fused_add_rms_norm(x, residual, weight, RMS_EPS, in_place=in_place)


def liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_layer_norm(x, weight, bias, LAYER_EPS)


def quack_rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Any:
    import quack

    return quack.rmsnorm(x, weight, residual=residual, eps=RMS_EPS, prenorm=residual is not None)


QUACK = gpu_peer("quack", quack_rms_norm, requires="quack:rmsnorm")


def norm_suite(
    name: str,
    case: Callable[..., Case],
    eager: Callable[..., Any],
    liger: Callable[..., Any],
    *peers: Variant,
    **options: Any,
) -> Suite:
    return Suite(
        name,
        dims=["rows", "width"],
        cpu_shapes=[(1024, 1024), (256, 4096), (8192, 128)],
        case=case,
        reference=getattr(reference, name),
        variants=[
            Variant("arcweld", getattr(arcweld, name)),
            *pytorch_peers(eager),
            liger_peer("liger", liger),
            *peers,
        ],
        **options,
    )


rms_norm = norm_suite(
    "rms_norm",
    partial(make_case, ["x"], ["weight"]),
    eager_rms_norm,
    liger_rms_norm,
    liger_peer("liger-in-place", partial(liger_rms_norm, in_place=True)),
    QUACK,
    shapes=[*SHAPES, (262144, 128)],
)
add_rms_norm = norm_suite(
    "add_rms_norm",
    partial(make_case, ["x", "residual"], ["weight"]),
    eager_add_rms_norm,
    liger_add_rms_norm,
    liger_peer("liger-in-place", partial(liger_add_rms_norm, in_place=True)),
    QUACK,
    shapes=SHAPES[:3],
    outputs=["normed", "summed"],
)
layer_norm = norm_suite(
    "layer_norm", partial(make_case, ["x"], ["weight", "bias"]), eager_layer_norm, liger_layer_norm, shapes=SHAPES
)


def gated_case(rows: int, width: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    normal = partial(torch.randn, dtype=dtype, device=device)
    inputs = {"x": normal(rows, width), "gate": normal(rows, width), "weight": normal(width)}
    stream, weight = inputs["x"].nbytes, inputs["weight"].nbytes
    return Case(
        inputs={name: tensor.requires_grad_() for name, tensor in inputs.items()},
        upstream=normal(rows, width),
        forward=Work(read=2 * stream + weight, written=stream),
        forward_backward=Work(read=5 * stream + 2 * weight, written=3 * stream + weight),
    )


def eager_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return eager_rms_norm(x, weight) * functional.silu(gate)


def fla_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, eps=RMS_EPS)


gated_rms_norm = Suite(
    "gated_rms_norm",
    dims=["rows", "width"],
    shapes=[(262144, 128), (1048576, 128), (8192, 4096)],
    cpu_shapes=[(8192, 128)],
    case=gated_case,
    reference=reference.rms_norm,
    variants=[
        Variant("arcweld", arcweld.rms_norm),
        *pytorch_peers(eager_gated_rms_norm),
        gpu_peer("fla", fla_gated_rms_norm, requires="fla.modules.norm.fused_norm_gate:rms_norm_gated"),
    ],
)
