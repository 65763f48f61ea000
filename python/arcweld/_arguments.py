"""What Python does to arguments before C++ checks their shapes, dtypes, devices and values."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# What an argument may be, as an error message says it and as `isinstance` takes it.
_Kind = tuple[str, tuple[type, ...]]
TENSOR: _Kind = ("a tensor", (Tensor,))
OPTIONAL_TENSOR: _Kind = ("a tensor or None", (Tensor, type(None)))
NUMBER: _Kind = ("a number", (float, int, torch.SymFloat, Real))
OPTIONAL_NUMBER: _Kind = ("a number or None", (type(None), *NUMBER[1]))
INTEGER: _Kind = ("an integer", (int, torch.SymInt, Integral))
BOOL: _Kind = ("a bool", (bool,))
STRING: _Kind = ("a string", (str,))
SCHEMA_KINDS = {
    "Tensor": TENSOR,
    "Optional[Tensor]": OPTIONAL_TENSOR,
    "float": NUMBER,
    "Optional[float]": OPTIONAL_NUMBER,
    "int": INTEGER,
    "bool": BOOL,
    "str": STRING,
}


def require(op: str, kind: _Kind, /, **arguments: Any) -> None:
    """Raises `TypeError` for the first argument of another kind. PyTorch's own error would be a `RuntimeError`."""
    description, types = kind
    for name, value in arguments.items():
        if not isinstance(value, types):
            raise TypeError(f"{op}: {name} must be {description}, but is {type(value).__name__}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call that takes these."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def autocast_operand(tensor: Tensor) -> Tensor:
    """Casts an operand of a matrix product as autocast would."""
    device = tensor.device.type
    is_eligible = device in ("cpu", "cuda") and tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
