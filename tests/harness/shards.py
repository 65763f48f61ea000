"""Cuts a call along its vocabulary, and puts the ranks' results together again."""

import torch
import torch.distributed as dist

import arcweld
from harness.calls import assert_accurate, assert_same_bits

VOCAB_DIMS = {"weight": 0, "bias": 0, "logits": -1, "teacher": -1, "teacher_weight": 0, "teacher_bias": 0}

# Where the shards start and end, for a vocabulary of about 500 and a number of ranks.
CUTS = {
    "uneven": lambda vocab, ranks: [0, *(77, 78, 400)[: ranks - 1], vocab],
    "empty": lambda vocab, ranks: [0, *(0, 264, 264)[: ranks - 1], vocab],
    # With four ranks, the last holds nothing but padding.
    "padded": lambda vocab, ranks: [0, *(264, 400, 528)[: ranks - 1], 640],
}


def make_shard(rank, vocab, cuts="uneven", **options):
    """The ranks hold the shards in reverse order."""
    edges, position = CUTS[cuts](vocab, rank.count), rank.count - 1 - rank.index
    return arcweld.VocabShard(None, edges[position], edges[position + 1] - edges[position], vocab, **options)


def own_part(tensor, dim, shard):
    """Padding is NaN."""
    padded = torch.cat([tensor, torch.full_like(tensor, torch.nan)], dim)
    return padded.narrow(dim, shard.start, shard.size).clone(memory_format=torch.contiguous_format)


def vocab_of(call):
    return next(call.tensors[name].shape[dim] for name, dim in VOCAB_DIMS.items() if name in call.tensors)


def sharded(call, shard):
    parts = {name: own_part(call.tensors[name], dim, shard) for name, dim in VOCAB_DIMS.items() if name in call.tensors}
    return call.with_tensors(**parts).with_options(shard=shard)


def assemble(rank, shard, results):
    """The unsharded results. Asserts that the ranks agree to the bit on the rest, and that padding has no gradient."""
    own = {name: result.cpu() for name, result in results.items()}
    parts = [part for _, part in sorted(rank.gather((shard.start, own)), key=lambda each: each[0])]
    whole = {name: result for name, result in own.items() if name not in VOCAB_DIMS}
    for part in parts:
        assert_same_bits({name: part[name] for name in whole}, whole)
    for name in own.keys() & VOCAB_DIMS:
        dim = VOCAB_DIMS[name]
        whole[name], padding = torch.cat([part[name] for part in parts], dim).tensor_split([shard.vocab_size], dim)
        assert not padding.any(), name
    return {name: result.to(rank.device) for name, result in whole.items()}


def assert_accurate_in_shards(rank, call, cuts="uneven", judge=assert_accurate):
    """Returns the unsharded results."""
    shard = make_shard(rank, vocab_of(call), cuts)
    results = assemble(rank, shard, sharded(call, shard).run())
    judge(call, results)
    return results


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()
