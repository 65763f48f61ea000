"""The collectives between the ranks that share a vocabulary."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from arcweld._library import CONSTANTS, Args, call_native, check_native

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

SUMMARY_FLOATS = CONSTANTS["VocabShard::kSummaryFloats"]


def run_over_shards(function: str, args: Args, rows: Tensor, gathers: int = 1, floats: int = SUMMARY_FLOATS) -> None:
    """Calls a C++ forward pass on `rows`, one for each token. With a shard that is before and after each all-gather."""
    if args["group"] is None:
        call_native(function, args)
        return
    group = _find_group(args["group"])
    own = _allocate_summaries(rows, floats)
    gathered = None
    for _ in range(gathers):
        call_native(function, args | {"own": own, "gathered": gathered})
        gathered = own.new_empty((group.size(), *own.shape))
        if own.numel() > 0:
            dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group)
    call_native(function, args | {"own": None, "gathered": gathered})


def check_over_shards(function: str, args: Args, rows: Tensor, floats: int = SUMMARY_FLOATS) -> None:
    """Raises what `run_over_shards` would for a bad argument, and runs nothing."""
    check_native(
        function, args | {"own": None if args["group"] is None else _allocate_summaries(rows, floats), "gathered": None}
    )


def run_summing_hidden_gradient(run: Callable[[Args], None], args: Args) -> None:
    """Runs a head's backward pass, and sums `grad_hidden` over the ranks if the shard asks for that."""
    grad_hidden = args["grad_hidden"]
    if grad_hidden is None or not args["sums_hidden_grad"]:
        run(args)
        return
    # The ranks' terms can cancel, so they are summed before they are rounded.
    total = torch.empty_like(grad_hidden, dtype=torch.float32)
    run(args | {"grad_hidden": total})
    if total.numel() > 0:
        dist.all_reduce(total, group=_find_group(args["group"]))
    grad_hidden.copy_(total)


def _allocate_summaries(rows: Tensor, floats: int) -> Tensor:
    return rows.new_empty((rows.shape[:-1].numel(), floats), dtype=torch.float32)


def _find_group(name: str) -> "ProcessGroup":
    c10d = dist.distributed_c10d
    return c10d._resolve_process_group(c10d.GroupName(name))  # type: ignore[attr-defined]
