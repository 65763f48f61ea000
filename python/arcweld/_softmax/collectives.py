"""The collectives between the ranks that share a vocabulary."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from arcweld._library import CONSTANTS, Args, call_native

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SUMMARY_FLOATS = CONSTANTS["VocabShard::kSummaryFloats"]


def run_over_shards(function: str, args: Args, rows: Tensor, gathers: int = 1) -> None:
    """Calls a C++ forward pass on `rows`, one for each token. With a shard that is before and after each all-gather."""
    if args["group"] is None:
        call_native(function, args)
        return
    group = _find_group(args["group"])
    own = rows.new_empty((rows.shape[:-1].numel(), _SUMMARY_FLOATS), dtype=torch.float32)
    gathered = None
    for _ in range(gathers):
        call_native(function, args | {"own": own, "gathered": gathered})
        gathered = own.new_empty((group.size(), *own.shape))
        if own.numel() > 0:
            dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group)
    call_native(function, args | {"own": None, "gathered": gathered})


def sum_over_ranks_(tensor: Tensor, group_name: str) -> None:
    """Sums a contiguous tensor over the ranks, in place. For use inside a registered op."""
    if tensor.numel() > 0:
        dist.all_reduce(tensor, group=_find_group(group_name))


def _find_group(name: str) -> "ProcessGroup":
    c10d = dist.distributed_c10d
    return c10d._resolve_process_group(c10d.GroupName(name))  # type: ignore[attr-defined]
