"""The activations and the pointwise ops."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from arcweld._layer.activation import Swiglu

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "squared_relu": lambda x: functional.relu(x) * functional.relu(x),
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


def activation(x: Tensor, kind: str = "silu") -> Tensor:
    """`arcweld.activation`."""
    return _ACTIVATIONS[kind](x)


def gated_activation(
    gate: Tensor, up: Tensor | None = None, kind: str | Swiglu = "silu", *, interleaved: bool = False
) -> Tensor:
    """`arcweld.gated_activation`, with the activation stored in between."""
    if up is None:
        gate, up = (gate[..., ::2], gate[..., 1::2]) if interleaved else gate.chunk(2, -1)
    if isinstance(kind, str):
        return activation(gate, kind) * up
    gate = _at_most(gate, kind.gate_limit)
    up = -_at_most(-_at_most(up, kind.up_limit), kind.up_limit)
    return _at_most(gate * torch.sigmoid(kind.alpha * gate), kind.activation_limit) * (up + kind.up_offset)


def _at_most(x: Tensor, limit: float | None) -> Tensor:
    """Not `clamp`, whose gradient at the limit depends on PyTorch's release."""
    return x if limit is None else torch.where(x > limit, limit, x)


def copy_(out: Tensor, x: Tensor) -> Tensor:
    """`arcweld.copy_`."""
    return out.copy_(x.detach())


def fill_(out: Tensor, value: float) -> Tensor:
    """`arcweld.fill_`."""
    return out.fill_(value)


def add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`arcweld.add`."""
    if out is None or out.dtype == a.dtype == b.dtype:
        return torch.add(a.detach(), b.detach(), out=out)
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    return out.copy_(a.detach().to(wide) + b.detach())
