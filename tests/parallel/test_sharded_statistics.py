"""`linear_token_stats`' further statistics on shards of a vocabulary."""

from functools import partial

import pytest
import torch

from harness.ops.head_stats import judge, lists_call, support_call
from harness.shards import CUTS, assert_accurate_in_shards, collectives_so_far, make_shard, sharded, vocab_of

# Some ranks have fewer tokens than `top_k`.
MAKERS = {
    "ids and top": partial(lists_call, top_k=90),
    "support": support_call,
    "all": partial(lists_call, support=12, top_k=3),
}
check_in_shards = partial(assert_accurate_in_shards, judge=judge)


@pytest.mark.parametrize("lists", MAKERS)
@pytest.mark.parametrize("cuts", CUTS)
def test_matches_the_whole_vocabulary(rank, lists, cuts):
    make = partial(MAKERS[lists], rank.device)
    check_in_shards(rank, make(torch.float32), cuts)
    check_in_shards(rank, make().with_options(recompute=False, temperature=0.7, softcap=20.0), cuts)
    check_in_shards(rank, make(rows=(0,)), cuts)


def test_a_tie_between_ranks_puts_the_lower_id_first(rank):
    call = lists_call(rank.device, torch.float32, rows=(3,), top_k=3)
    call.tensors["bias"][[500, 300, 77, 70]] = 50.0
    call.tensors["weight"][[500, 300, 77, 70]] = 0
    assert check_in_shards(rank, call, "uneven")["top_ids"].tolist() == [[70, 77, 300]] * 3


def test_forward_has_one_collective(rank):
    whole = MAKERS["all"](rank.device)
    call = sharded(whole, make_shard(rank, vocab_of(whole)))
    before = collectives_so_far()
    call.forward()
    assert collectives_so_far() == before + 1
