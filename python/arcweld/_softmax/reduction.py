"""The arguments with which every loss masks and reduces its rows."""

import torch
from torch import Tensor

from arcweld._arguments import OPTIONAL_NUMBER, OPTIONAL_TENSOR, STRING, require

# What `reduction_arguments` returns, as part of an op's schema.
REDUCTION_SCHEMA = "str reduction, float? divisor, Tensor? divisor_tensor"

_MASK_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32)


def reduction_arguments(
    op: str, reduction: str, divisor: float | Tensor | None
) -> tuple[str, float | None, Tensor | None]:
    """The reduction, and its divisor as either a number or a tensor with no dimensions."""
    require(op, STRING, reduction=reduction)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{op}: reduction must be 'none', 'sum' or 'mean', but is '{reduction}'")
    if not isinstance(divisor, Tensor):
        require(op, ("a number, a tensor or None", OPTIONAL_NUMBER[1]), divisor=divisor)
        return reduction, divisor, None
    if divisor.numel() != 1:
        raise ValueError(f"{op}: divisor must have one element, but has shape {list(divisor.shape)}")
    if divisor.is_complex():
        raise TypeError(f"{op}: divisor must have a real dtype, but is {divisor.dtype}")
    scalar = divisor.detach().reshape(())
    return reduction, None, scalar if scalar.dtype in (torch.int32, torch.int64) else scalar.to(torch.float32)


def mask_argument(op: str, mask: Tensor | None) -> Tensor | None:
    """The mask, in a dtype that the kernels read."""
    require(op, OPTIONAL_TENSOR, mask=mask)
    if mask is None:
        return None
    return mask.detach() if mask.dtype in _MASK_DTYPES else mask.to(torch.bool)


def allocate_loss(like: Tensor, tokens: tuple[int, ...], reduction: str) -> Tensor:
    return like.new_empty(tokens if reduction == "none" else (), dtype=torch.float32)
