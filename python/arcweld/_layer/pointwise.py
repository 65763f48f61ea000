"""Copy, fill and add, in bfloat16, float16 and float32. None of them is differentiable."""

import torch
from torch import Tensor

from arcweld._arguments import NUMBER, TENSOR, require
from arcweld._library import define_writing_op


def copy_(out: Tensor, x: Tensor) -> Tensor:
    """Rounds `x` into `out`, which has the same shape, and returns `out`."""
    require("copy_", TENSOR, out=out, x=x)
    _copy(_writable("copy_", out), _detached(x))
    return out


def fill_(out: Tensor, value: float) -> Tensor:
    """Sets every element of `out` to `value`, and returns `out`. A value beyond its range becomes an infinity."""
    require("fill_", TENSOR, out=out)
    require("fill_", NUMBER, value=value)
    _fill(_writable("fill_", out), float(value))
    return out


def add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a + b`, summed in float32 and rounded once. No gradient flows back to either.

    Args:
        a: Of any shape.
        b: Of the same shape.
        out: Receives the sum, and may be `a` or `b`. By default it is new, in the dtype that the two promote to.
    """
    require("add", TENSOR, a=a, b=b)
    if out is None:
        out = a.new_empty(a.shape, dtype=torch.promote_types(a.dtype, b.dtype))
    require("add", TENSOR, out=out)
    _add(_detached(a), _detached(b), _writable("add", out))
    return out


def _writable(op: str, out: Tensor) -> Tensor:
    """Autograd would go on differentiating whatever computed the old values."""
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: out must not require grad outside torch.no_grad(), since {op} has no gradient")
    return out


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


_copy = define_writing_op("copy_(Tensor(a!) out, Tensor x) -> ()")
_fill = define_writing_op("fill_(Tensor(a!) out, float value) -> ()")
_add = define_writing_op("add(Tensor a, Tensor b, Tensor(a!) out) -> ()")
