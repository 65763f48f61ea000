"""A nearly certain token's rank must not round away the other ranks' sums, nor its own."""

import torch

from harness.confident import HEADS, LEADS, LOSSES, assert_small_values_are_accurate
from harness.shards import assemble, make_shard, sharded, vocab_of


def test_results_and_gradients(rank):
    for make in (HEADS | LOSSES).values():
        call = make(rank.device, torch.float32, max(LEADS))
        shard = make_shard(rank, vocab_of(call), "padded")
        assert_small_values_are_accurate(call, assemble(rank, shard, sharded(call, shard).run()))
