"""How every loss reduces its rows."""

import torch
from torch import Tensor


def reduce_rows(
    losses: Tensor, masked: Tensor, reduction: str, divisor: float | Tensor | None, counts: Tensor | None = None
) -> Tensor:
    """A masked row counts as 0. So does the mean of no rows, whatever the divisor.

    `counts` is what each row adds to the default divisor, in place of 1.
    """
    losses = losses.masked_fill(masked, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction != "mean":
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', but is {reduction!r}")
    count = (~masked).sum().to(losses.dtype)
    if divisor is None and counts is not None:
        total = counts.masked_fill(masked, 0).sum()
        return losses.sum() / total.masked_fill(total == 0, torch.inf)
    if divisor is None:
        divisor = count
    elif isinstance(divisor, Tensor):
        divisor = divisor.detach().to(losses.dtype)
    return losses.sum() / torch.where(count > 0, divisor, torch.ones_like(count))
