"""`linear_distill_loss` on shards of a vocabulary, against the unsharded reference."""

import math
from dataclasses import replace

import pytest
import torch

from harness.calls import assert_same_bits
from harness.ops.distill import DIVERGENCES, KINDS, linear_distill_call, self_taught
from harness.ops.head import in_chunks
from harness.shards import assert_accurate_in_shards, collectives_so_far, make_shard, sharded, vocab_of
from harness.tokens import assert_keeps_fp32_accuracy


@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_whole_vocabulary(rank, kind):
    each = linear_distill_call(rank.device, kind=kind, reduction="none", through=("loss", "entropy"))
    reduced = linear_distill_call(rank.device, torch.float32, kind=kind, seed=1)
    reduced.tensors["bias"][:77] = reduced.tensors["teacher_bias"][:77] = -math.inf  # All that one rank holds.
    for call, cuts in [
        (each, "padded"),
        (each.with_options(recompute=True, softcap=6.0, beta=0.2), "empty"),
        (reduced, "uneven"),
        (in_chunks(reduced, budget=300_000), "empty"),
        (linear_distill_call(rank.device, kind=kind, rows=(0,)), "uneven"),
    ]:
        assert_keeps_fp32_accuracy(call, assert_accurate_in_shards(rank, call, cuts))


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_an_equal_teacher_gives_exactly_0(rank, kind):
    call = self_taught(linear_distill_call(rank.device, kind=kind))
    assert not any(result.any() for result in sharded(call, make_shard(rank, vocab_of(call))).run().values())


@pytest.mark.parametrize(("kind", "gathers"), [("forward_kl", 1), ("jsd", 2)])
def test_collectives(rank, kind, gathers):
    whole = linear_distill_call(rank.device, kind=kind)
    call = sharded(whole, make_shard(rank, vocab_of(whole)))
    for trained, reductions in [("hidden", 1), ("weight", 0)]:
        before = collectives_so_far()
        replace(call, differentiable=(trained,)).run()
        assert collectives_so_far() == before + gathers + reductions


@pytest.mark.ranks(1, 2)
def test_compiles_whole(rank):
    torch.compiler.reset()
    call = sharded(linear_distill_call(rank.device, kind="jsd"), make_shard(rank, 517))
    assert_same_bits(call.run(torch.compile(call.function, fullgraph=True, backend="aot_eager")), call.run())
