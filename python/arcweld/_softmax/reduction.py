"""The arguments with which every loss masks and reduces its rows."""

import torch
from torch import Tensor

from arcweld._arguments import NUMBER, OPTIONAL_TENSOR, require
from arcweld._library import Args

# What `reduction_arguments` returns, as part of an op's schema.
REDUCTION_SCHEMA = "str reduction, Scalar? divisor, Tensor? divisor_tensor"
UNREDUCED: Args = {"reduction": "none", "divisor": None, "divisor_tensor": None}

_MASK_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32)


def reduction_arguments(op: str, reduction: str, divisor: float | Tensor | None) -> Args:
    """The reduction, and its divisor as either a number or a tensor with no dimensions."""
    if not isinstance(divisor, Tensor):
        require(op, ("a number, a tensor or None", (type(None), *NUMBER[1])), divisor=divisor)
        return {"reduction": reduction, "divisor": divisor, "divisor_tensor": None}
    if divisor.numel() != 1:
        raise ValueError(f"{op}: divisor must have one element, but has shape {list(divisor.shape)}")
    if divisor.is_complex():
        raise TypeError(f"{op}: divisor must have a real dtype, but is {divisor.dtype}")
    scalar = divisor.detach().reshape(())
    if scalar.dtype not in (torch.int32, torch.int64):
        scalar = scalar.to(torch.float32)
    return {"reduction": reduction, "divisor": None, "divisor_tensor": scalar}


def reduction_weight(args: Args, counts: Tensor) -> Tensor:
    """What a sum or a mean multiplies each row's loss by, where by default a mean divides by the sum of `counts`."""
    if args["reduction"] == "sum" or args["divisor"] is not None:
        return counts.new_full((), 1 / (args["divisor"] or 1), dtype=torch.float32)
    divisor = counts.sum(dtype=torch.float64) if args["divisor_tensor"] is None else args["divisor_tensor"]
    return divisor.float().reciprocal().where(divisor != 0, 0)


def mask_argument(op: str, mask: Tensor | None) -> Tensor | None:
    """The mask, in a dtype that the kernels read."""
    require(op, OPTIONAL_TENSOR, mask=mask)
    if mask is None:
        return None
    return mask.detach() if mask.dtype in _MASK_DTYPES else mask.to(torch.bool)


def allocate_loss(args: Args, like: Tensor, tokens: tuple[int, ...]) -> Tensor:
    return like.new_empty(tokens if args["reduction"] == "none" else (), dtype=torch.float32)
