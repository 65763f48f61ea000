"""The norms."""

import torch
from torch import Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    scaled = _scaled_to_unit_rms(x, weight, eps, zero_centered)
    return (scaled if gate is None else scaled * torch.nn.functional.silu(gate)).to(out_dtype or x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    summed = (x + residual).to(residual.dtype)
    return rms_norm(summed, weight, eps, zero_centered=zero_centered, out_dtype=out_dtype or x.dtype), summed


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    scaled = _scaled_to_unit_rms(x - x.mean(-1, keepdim=True), weight, eps, zero_centered)
    return (scaled if bias is None else scaled + bias).to(out_dtype or x.dtype)


def _scaled_to_unit_rms(x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    normalized = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normalized
    return normalized * (1 + weight if zero_centered else weight)
