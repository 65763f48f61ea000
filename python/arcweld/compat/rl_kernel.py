"""RL-Kernel's fused linear log-prob, under each of its three names."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import arcweld

__all__ = ["FusedLinearLogpSM90Op", "NativeLinearLogpOp", "TritonLinearLogpOp"]


class FusedLinearLogpSM90Op:
    """`arcweld.linear_logp`, on any device. It synchronises, to raise `ValueError` for any target outside `[0, V)`."""

    def __init__(self) -> None:
        # Keyed by what all the ranks hold, so that they all make a new shard, which is a collective, or none does.
        self._shards: dict[tuple[Any, ...], arcweld.VocabShard] = {}

    def __call__(
        self,
        hidden: Tensor,
        lm_head_weight: Tensor,
        target_ids: Tensor,
        bias: Tensor | None = None,
        *,
        tp_group: Any = None,
        vocab_start_index: int = 0,
        global_vocab_size: int | None = None,
    ) -> Tensor:
        """`target_ids` and `bias` may have any shape. The result has `hidden`'s, less the last dimension.

        With `tp_group`, `lm_head_weight` holds the rows from `vocab_start_index` on. The vocabulary then ends with the
        last rank's rows, unless `global_vocab_size` says otherwise.
        """
        target_ids = target_ids.to(hidden.device, torch.promote_types(target_ids.dtype, torch.int32))
        size = len(lm_head_weight)
        extremes = torch.stack(target_ids.aminmax()).long() if target_ids.numel() else target_ids.new_zeros(2).long()
        if tp_group is not None:
            shard, extremes = self._agree(tp_group, vocab_start_index, size, global_vocab_size, extremes)
        elif vocab_start_index == 0 and global_vocab_size in (None, size):
            shard = None
        else:
            raise ValueError(
                f"linear_logp: without tp_group, vocab_start_index must be 0 and global_vocab_size None or {size}, "
                f"but they are {vocab_start_index} and {global_vocab_size}"
            )
        vocab_size = size if shard is None else shard.vocab_size
        for target in extremes.flatten().tolist():
            if not 0 <= target < vocab_size:
                raise ValueError(
                    f"linear_logp: target_ids out of range: must be in [0, {vocab_size}), but has {target}"
                )
        tokens = hidden.shape[:-1]
        if target_ids.numel() != tokens.numel():
            raise ValueError(
                f"linear_logp: target_ids must have an id for each of the {tokens.numel()} tokens, "
                f"but has {target_ids.numel()}"
            )
        bias = None if bias is None else bias.flatten()
        return arcweld.linear_logp(hidden, lm_head_weight, target_ids.reshape(tokens), bias, shard=shard)

    apply = __call__

    def _agree(
        self, group: Any, start: int, size: int, vocab_size: int | None, extremes: Tensor
    ) -> tuple[arcweld.VocabShard, Tensor]:
        """The shard, and every rank's lowest and highest target, so that the ranks raise together or not at all."""
        own = torch.cat(
            [extremes.new_tensor([start, start + size, -1 if vocab_size is None else vocab_size]), extremes]
        )
        gathered = own.new_empty(dist.get_world_size(group), len(own))
        dist.all_gather_into_tensor(gathered.flatten(), own, group)
        layout, extremes = gathered.cpu().split([3, 2], dim=1)
        key = (group, *layout.flatten().tolist())
        if key not in self._shards:
            last_end = int(layout[:, 1].max())
            self._shards[key] = arcweld.VocabShard(group, start, size, last_end if vocab_size is None else vocab_size)
        return self._shards[key], extremes


TritonLinearLogpOp = NativeLinearLogpOp = FusedLinearLogpSM90Op
