"""`DTensor` weights and logits, and a head under FSDP2."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.ops.head import head_call, head_loss_call, head_stats_call
from harness.ops.loss import cross_entropy_call, distill_call
from harness.shards import VOCAB_DIMS, assemble, sharded, vocab_of
from harness.tokens import Draw

HEADS = {"linear_logp": head_call, "linear_token_stats": head_stats_call, "linear_cross_entropy": head_loss_call}
LOSSES = {"cross_entropy": cross_entropy_call, "distill_loss": distill_call}


def mesh_of(rank):
    return DeviceMesh.from_group(dist.group.WORLD, rank.device.type)


def with_dtensors(rank, call, placement, whole=None):
    """`call` holds the local parts of `whole`'s tensors that have a vocabulary."""

    def wrap(name):
        like = (whole or call).tensors[name]
        return DTensor.from_local(
            call.tensors[name], mesh_of(rank), [placement], shape=like.shape, stride=like.stride()
        )

    return call.with_tensors(**{name: wrap(name) for name in call.tensors.keys() & VOCAB_DIMS})


def local_results(results, placement):
    names = results.keys() & VOCAB_DIMS
    assert {results[name].placements for name in names} == {(placement,)}
    return results | {name: results[name].to_local() for name in names}


def shard_like_dtensor(rank, vocab):
    size = -(-vocab // rank.count)
    return arcweld.VocabShard(None, rank.index * size, min(size, vocab - rank.index * size), vocab)


@pytest.mark.parametrize("op", HEADS)
def test_a_replicated_weight_is_a_plain_one(rank, op):
    call = HEADS[op](rank.device)
    assert_same_bits(local_results(with_dtensors(rank, call, Replicate()).run(), Replicate()), call.run())


@pytest.mark.parametrize("op", HEADS)
def test_a_sharded_weight_works_with_a_shard(rank, op):
    whole, shard = HEADS[op](rank.device, torch.float32), shard_like_dtensor(rank, 517)
    call = with_dtensors(rank, sharded(whole, shard), Shard(0), whole)
    assert_accurate(whole, assemble(rank, shard, local_results(call.run(), Shard(0))))
    with pytest.raises(ValueError, match=re.escape(f"{op}: weight is a Shard(0) DTensor, which needs shard=")):
        call.with_options(shard=None).forward()


@pytest.mark.parametrize("op", LOSSES)
def test_sharded_logits_work_with_a_shard(rank, op):
    whole = LOSSES[op](rank.device, torch.float32)
    shard, placement = shard_like_dtensor(rank, vocab_of(whole)), Shard(whole.tensors["logits"].ndim - 1)
    call = with_dtensors(rank, sharded(whole, shard), placement, whole)
    assert_accurate(whole, assemble(rank, shard, local_results(call.run(), placement)))


def test_refuses_other_placements(rank):
    call = head_call(rank.device)
    for placement in (Shard(1), Partial()):
        weight = DTensor.from_local(call.tensors["weight"], mesh_of(rank), [placement])
        with pytest.raises(ValueError, match=re.escape("weight must be a Replicate DTensor, or Shard(0) over one")):
            call.with_tensors(weight=weight).forward()


@pytest.mark.ranks(2)
def test_compiles_with_a_sharded_weight_under_autocast(rank):
    torch.compiler.reset()
    whole, shard = head_call(rank.device, torch.float32, vocab=512), shard_like_dtensor(rank, 512)
    call = with_dtensors(rank, sharded(whole, shard), Shard(0), whole)
    step = torch.autocast(rank.device.type, torch.bfloat16)(arcweld.linear_logp)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(local_results(call.run(compiled), Shard(0)), local_results(call.run(step), Shard(0)))


VOCAB, WIDTH = 101, 24


class Head(nn.Linear):
    def forward(self, hidden, target, ops):
        return ops.linear_token_stats(hidden, self.weight, target, self.bias)


class Model(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.embedding, self.block, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH), Head(WIDTH, VOCAB)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, target, ops=arcweld):
        stats = self.head(self.block(self.embedding(tokens)).tanh(), target, ops)
        return -(stats.logp + 0.1 * stats.entropy).mean()


# Which modules get an FSDP group of their own, besides the root. Tied modules must be in one group.
WRAPPINGS = {
    "untied, head alone": (False, lambda model: [model.embedding, model.block, model.head]),
    "untied, head in the root": (False, lambda model: [model.block]),
    "tied, in the root": (True, lambda model: [model.block]),
    "tied, in one group": (True, lambda model: [model.block, [model.embedding, model.head]]),
}


def batch_of(index, device):
    draw = Draw(device, index)
    return draw.targets((2, 9), VOCAB).clamp(min=0), draw.targets((2, 9), VOCAB)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
def test_a_head_trains_under_fsdp2(rank, wrapping, dtype, tolerance):
    """Each rank has tokens of its own. The truth is one fp64 model that sees them all."""
    is_tied, groups = WRAPPINGS[wrapping]
    torch.manual_seed(0)
    model = Model(is_tied).to(rank.device)
    truth = copy.deepcopy(model).double()
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    wrap = partial(fully_shard, mesh=mesh_of(rank), mp_policy=policy, reshard_after_forward=True)
    for group in [*groups(model), model]:
        wrap(group)

    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, truth)]
    for step in range(2):
        batches = [batch_of(step * rank.count + index, rank.device) for index in range(rank.count)]
        model(*batches[rank.index]).backward()
        torch.stack([truth(*batch, arcweld.reference) for batch in batches]).mean().backward()
        for (name, parameter), expected in zip(model.named_parameters(), truth.parameters(), strict=True):
            gradient = torch.cat(rank.gather(parameter.grad.to_local().cpu()))
            assert relative_error(gradient, expected.grad.cpu()) < tolerance, name
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_an_fsdp2_weight_is_refused_outside_its_forward(rank):
    head = fully_shard(Head(WIDTH, VOCAB, device=rank.device), mesh=mesh_of(rank))
    hidden, (_, target) = torch.ones(2, 9, WIDTH, device=rank.device), batch_of(0, rank.device)
    with pytest.raises(ValueError, match="call linear_logp inside the forward of the module that owns it"):
        arcweld.linear_logp(hidden, head.weight, target)
