"""The activations and the pointwise ops."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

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


def gated_activation(gate: Tensor, up: Tensor | None = None, kind: str = "silu") -> Tensor:
    """`arcweld.gated_activation`, with the activation stored in between."""
    if up is None:
        gate, up = gate.chunk(2, -1)
    return activation(gate, kind) * up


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
