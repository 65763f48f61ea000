"""A product whose operands are rounded to E4M3, in both passes."""

from typing import Any

import torch
from torch import Tensor


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded values, and each row's scale."""
    largest = x.abs().amax(1, keepdim=True) if x.shape[1] else x.new_zeros(len(x), 1)
    scales = (largest * (1 / 448)).clamp(min=torch.finfo(torch.float32).tiny)
    return (x * scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype), scales


def _rounded(x: Tensor) -> Tensor:
    return torch.mul(*_quantize(x))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        values, scales = _quantize(x)
        ctx.save_for_backward(values, scales, weight)
        return (values * scales) @ _rounded(weight).T

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        values, scales, weight = ctx.saved_tensors
        with torch.autocast(grad_out.device.type, enabled=False):
            return _rounded(grad_out) @ _rounded(weight.T).T, _rounded((grad_out * scales).T) @ values


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(kind, enabled=False):
        out: Tensor = _Product.apply(x.to(dtype).to(wide).reshape(-1, x.shape[-1]), weight.to(wide))
    out = out if bias is None else out + bias.to(dtype)
    return out.to(dtype).view(*x.shape[:-1], len(weight))
