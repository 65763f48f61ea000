"""`arcweld.compat.rl_kernel`, alone and on shards."""

import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from arcweld.compat import rl_kernel
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.head import head_call
from harness.shards import assemble, make_shard, sharded


def unmasked_call(device, **sizes):
    call = head_call(device, **sizes)
    call.tensors["target"].clamp_(min=0)
    return call


def through(op, call, **options):
    def function(hidden, weight, target, bias):
        return op(hidden, lm_head_weight=weight, target_ids=target, bias=bias, **options)

    return replace(call, function=function, options={})


@pytest.mark.parametrize("name", rl_kernel.__all__)
def test_is_linear_logp(device, name):
    op = getattr(rl_kernel, name)()
    for call in (unmasked_call(device), unmasked_call(device, rows=(0,))):
        assert_same_bits(through(op, call).run(), call.run())
        assert_same_bits(through(op.apply, call, global_vocab_size=517).run(), call.run())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (9, 3)], ids=str)
def test_targets_and_bias_may_have_any_shape(device, shape, dtype):
    op, call = rl_kernel.FusedLinearLogpSM90Op(), unmasked_call(device, rows=(3, 9))

    def reshaped(hidden, weight, target, bias):
        return op(hidden, weight, target.reshape(shape).to(dtype), bias[None])

    assert_same_bits(replace(call, function=reshaped, options={}).run(), call.run())


def test_refuses_another_number_of_targets():
    call = unmasked_call("cpu", rows=(3, 9))
    with pytest.raises(ValueError, match="target_ids must have an id for each of the 27 tokens, but has 9"):
        through(rl_kernel.FusedLinearLogpSM90Op(), call.with_tensors(target=call.tensors["target"][0])).forward()


@pytest.mark.parametrize("target", [-100, -1, 517])
def test_refuses_any_target_out_of_range(device, target):
    call = unmasked_call(device)
    call.tensors["target"][1, 2] = target
    with pytest.raises(ValueError, match=re.escape(f"target_ids out of range: must be in [0, 517), but has {target}")):
        through(rl_kernel.FusedLinearLogpSM90Op(), call).forward()


@pytest.mark.parametrize("options", [{"vocab_start_index": 3}, {"global_vocab_size": 1000}])
def test_a_shard_needs_a_group(options):
    with pytest.raises(ValueError, match="without tp_group, vocab_start_index must be 0 and global_vocab_size None or"):
        through(rl_kernel.FusedLinearLogpSM90Op(), unmasked_call("cpu"), **options).forward()


def test_one_op_follows_changing_shards(rank):
    op, call = rl_kernel.FusedLinearLogpSM90Op(), unmasked_call(rank.device, dtype=torch.float32)
    for cuts, vocab_size in [("uneven", None), ("padded", 517), ("empty", 517), ("uneven", None)]:
        shard = make_shard(rank, 517, cuts)
        options = {"tp_group": dist.group.WORLD, "vocab_start_index": shard.start, "global_vocab_size": vocab_size}
        assert_accurate(call, assemble(rank, shard, through(op, sharded(call, shard), **options).run()))


def test_a_gap_or_one_ranks_bad_target_raises_on_all(rank):
    op, shard = rl_kernel.FusedLinearLogpSM90Op(), make_shard(rank, 517)
    call = sharded(unmasked_call(rank.device), shard)
    with pytest.raises(ValueError, match=re.escape("leave a gap at [0, 1)")):
        through(op, call, tp_group=dist.group.WORLD, vocab_start_index=shard.start + 1).forward()
    if rank.index == 0:
        call.tensors["target"][0, 0] = -100
    with pytest.raises(ValueError, match=re.escape("must be in [0, 517), but has -100")):
        through(op, call, tp_group=dist.group.WORLD, vocab_start_index=shard.start).forward()
