"""How every loss reduces its rows."""

import torch
from torch import Tensor


def reduce_rows(losses: Tensor, masked: Tensor, reduction: str, divisor: float | Tensor | None) -> Tensor:
    """A masked row counts as 0. So does the mean of no rows, whatever the divisor."""
    losses = losses.masked_fill(masked, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction != "mean":
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', but is {reduction!r}")
    count = (~masked).sum().to(losses.dtype)
    if divisor is None:
        divisor = count
    elif isinstance(divisor, Tensor):
        divisor = divisor.detach().to(losses.dtype)
    return losses.sum() / torch.where(count > 0, divisor, torch.ones_like(count))
