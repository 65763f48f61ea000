"""Copy, fill and add, in bfloat16, float16 and float32. None of them is differentiable."""

import torch
from torch import Tensor

from arcweld._arguments import NUMBER, TENSOR, require
from arcweld._library import define_writing_op


def copy_(out: Tensor, x: Tensor) -> Tensor:
    """Rounds `x` into `out`, which has the same shape, and returns `out`."""
    _copy(out=_writable("copy_", out), x=x)
    return out


def fill_(out: Tensor, value: float) -> Tensor:
    """Sets every element of `out` to `value`, and returns `out`. A value beyond its range becomes an infinity."""
    require("fill_", NUMBER, value=value)
    _fill(out=_writable("fill_", out), value=float(value))
    return out


def add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a + b`, summed in float32 and rounded once. No gradient flows back to either.

    Args:
        a: Of any shape.
        b: Of the same shape.
        out: Receives the sum, and may be `a` or `b`. By default it is new, in the dtype that the two promote to.
    """
    if out is None:
        require("add", TENSOR, a=a, b=b)
        out = a.new_empty(a.shape, dtype=torch.promote_types(a.dtype, b.dtype))
    _add(a=a, b=b, out=_writable("add", out))
    return out


def _writable(op: str, out: Tensor) -> Tensor:
    """Autograd would go on differentiating whatever computed the old values."""
    if isinstance(out, Tensor) and out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: out must not require grad outside torch.no_grad(), since {op} has no gradient")
    return out


_copy = define_writing_op("copy_(Tensor(a!) out, Tensor x) -> ()")
_fill = define_writing_op("fill_(Tensor(a!) out, Scalar value) -> ()")
_add = define_writing_op("add(Tensor a, Tensor b, Tensor(a!) out) -> ()")
