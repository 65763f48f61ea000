"""Making a `VocabShard`. What is wrong on one rank must raise on all, and leave the group usable."""

import copy
import re

import pytest
import torch.distributed as dist

import arcweld

# What rank 1 changes, when each rank would hold 10 tokens of 10 for each rank.
SPOILED = [
    ({"start": 11, "size": 9}, ValueError, "but leave a gap at [10, 11)"),
    ({"size": 9}, ValueError, "but leave a gap at [19, 20)"),
    ({"size": 0}, ValueError, "but leave a gap at [10, 20)"),
    ({"start": 8, "size": 12}, ValueError, "shards must not overlap, but ranks 0 and 1 both hold [8, 10)"),
    ({"start": 0}, ValueError, "shards must not overlap, but ranks 0 and 1 both hold [0, 10)"),
    ({"vocab_size": 7}, ValueError, "vocab_size must be the same on every rank, but is ["),
    ({"reduce_hidden_grad": False}, ValueError, "reduce_hidden_grad must be the same on every rank, but is [True, F"),
    ({"start": -1}, ValueError, "VocabShard on rank 1: start must be at least 0, but is -1"),
    ({"vocab_size": 0}, ValueError, "VocabShard on rank 1: vocab_size must be at least 1, but is 0"),
    ({"size": 10.0}, TypeError, "VocabShard on rank 1: size must be an integer, but is float"),
    ({"reduce_hidden_grad": None}, TypeError, "VocabShard on rank 1: reduce_hidden_grad must be a bool, but is None"),
]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(("change", "error", "message"), SPOILED)
def test_one_bad_rank_raises_on_all(rank, change, error, message):
    arguments = {"start": 10 * rank.index, "size": 10, "vocab_size": 10 * rank.count}
    with pytest.raises(error, match=re.escape(message)):
        arcweld.VocabShard(None, **arguments | (change if rank.index == 1 else {}))
    assert arcweld.VocabShard(dist.group.WORLD, **arguments).start == 10 * rank.index


def test_the_first_and_the_last_token_need_a_rank(rank):
    for first, gap in [(1, "[0, 1)"), (0, f"[{rank.count}, {rank.count + 1})")]:
        with pytest.raises(ValueError, match=re.escape(f"leave a gap at {gap}")):
            arcweld.VocabShard(None, first + rank.index, 1, rank.count + 1)


def test_a_model_that_holds_a_shard_can_be_copied(rank):
    shard = arcweld.VocabShard(dist.group.WORLD, rank.index, 1, 1, reduce_hidden_grad=False)
    assert copy.deepcopy({"shard": shard})["shard"] is shard
    assert repr(shard) == f"VocabShard(start={rank.index}, size=1, vocab_size=1, reduce_hidden_grad=False)"


def test_refuses_what_is_no_group(rank):
    with pytest.raises(TypeError, match="group must be None or a process group that this rank is in, but is str"):
        arcweld.VocabShard("world", 0, 1, 1)


def test_needs_torch_distributed():
    with pytest.raises(RuntimeError, match=re.escape("torch.distributed must be initialized")):
        arcweld.VocabShard(None, 0, 1, 1)
