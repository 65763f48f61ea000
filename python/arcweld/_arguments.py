"""What Python does to arguments before C++ checks their shapes, dtypes, devices and values."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# What an argument may be, as an error message says it and as `isinstance` takes it.
Kind = tuple[str, tuple[type, ...]]


def optional(kind: Kind) -> Kind:
    description, types = kind
    return f"{description} or None", (type(None), *types)


TENSOR: Kind = ("a tensor", (Tensor,))
OPTIONAL_TENSOR = optional(TENSOR)
NUMBER: Kind = ("a number", (float, int, torch.SymFloat, torch.SymInt, Real))
INTEGER: Kind = ("an integer", (int, torch.SymInt, Integral))
BOOL: Kind = ("a bool", (bool,))
STRING: Kind = ("a string", (str,))


def require(op: str, kind: Kind, /, **arguments: Any) -> None:
    """For arguments that Python uses before an op's declaration checks them."""
    for name, value in arguments.items():
        if not isinstance(value, kind[1]):
            raise wrong_type(op, name, kind, value)


def wrong_type(op: str, name: str, kind: Kind, value: Any) -> TypeError:
    """PyTorch's own error would be a `RuntimeError`."""
    return TypeError(f"{op}: {name} must be {kind[0]}, but is {type(value).__name__}")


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


def allows_tf32() -> bool:
    """Whether PyTorch's own fp32 products on a GPU are TF32. Its older getters raise once a newer setter was used."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# Dynamo can't trace the getter, but guards every graph on the setting. This is `assume_constant_result`, without the
# seconds that its import of Dynamo takes.
allows_tf32._dynamo_marked_constant = True  # type: ignore[attr-defined]
