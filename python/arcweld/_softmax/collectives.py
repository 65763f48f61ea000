"""The collectives between the ranks that share a vocabulary."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

SUMMARY_FLOATS = 8


def new_summaries(like: Tensor, tokens: int) -> Tensor:
    """Room for what this rank's columns add to each token's statistics."""
    return like.new_empty((tokens, SUMMARY_FLOATS), dtype=torch.float32)


def gather_summaries(own: Tensor, group_name: str) -> Tensor:
    """Every rank's `own`, as `[ranks, *own.shape]`. For use inside a registered op."""
    group = _find_group(group_name)
    gathered = own.new_empty((group.size(), *own.shape))
    if own.numel() > 0:
        dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group)
    return gathered


def sum_over_ranks_(tensor: Tensor, group_name: str) -> None:
    """Sums a contiguous tensor over the ranks, in place. For use inside a registered op."""
    if tensor.numel() > 0:
        dist.all_reduce(tensor, group=_find_group(group_name))


def _find_group(name: str) -> "ProcessGroup":
    c10d = dist.distributed_c10d
    return c10d._resolve_process_group(c10d.GroupName(name))  # type: ignore[attr-defined]
