"""The head and the losses on shards of a vocabulary, against the unsharded reference."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import arcweld
from harness.calls import assert_accurate, assert_same_bits, changed, with_options
from harness.ops.head import frozen, head_call, head_loss_call, head_stats_call, in_chunks, with_class_weights
from harness.ops.loss import (
    KINDS,
    cross_entropy_call,
    distill_call,
    grpo_call,
    near_call,
    stats_call,
    weighted_call,
    z_loss_call,
)
from harness.shards import (
    CUTS,
    assemble,
    assert_accurate_in_shards,
    collectives_so_far,
    make_shard,
    sharded,
    vocab_of,
)
from harness.tokens import IGNORED, assert_keeps_fp32_accuracy, with_temperatures

HEADS = {"linear_logp": head_call, "linear_token_stats": head_stats_call, "linear_cross_entropy": head_loss_call}
OPS = HEADS | {
    "token_stats": stats_call,
    "cross_entropy": cross_entropy_call,
    "distill_loss": distill_call,
    "z_loss": z_loss_call,
    "grpo_loss": grpo_call,
}


CAPPED = {"logit_scale": 1.5, "softcap": 6.0}
SMOOTHED = {"label_smoothing": 0.1, "z_loss": 0.01}
VARIANTS = {
    "linear_logp, capped": with_options(head_call, temperature=0.7, **CAPPED),
    "linear_logp, kept, no bias": with_options(partial(head_call, bias=False), recompute=False),
    "linear_logp, few tokens": partial(head_call, rows=(5,)),
    "linear_token_stats, temperatures": changed(head_stats_call, with_temperatures),
    "linear_token_stats, kept, capped": with_options(head_stats_call, recompute=False, **CAPPED),
    "linear_cross_entropy, smoothed": with_options(partial(head_loss_call, reduction="none"), **SMOOTHED, **CAPPED),
    "linear_cross_entropy, kept": with_options(partial(head_loss_call, seed=1), recompute=False, divisor=9, **SMOOTHED),
    "linear_cross_entropy, no bias": with_options(partial(head_loss_call, bias=False, deviation=30.0), z_loss=0.01),
    "linear_cross_entropy, in chunks": changed(partial(head_loss_call, bias=False, seed=1), in_chunks),
    "linear_cross_entropy, weighted": with_options(changed(head_loss_call, with_class_weights), **SMOOTHED),
    "linear_cross_entropy, recomputed": with_options(
        changed(head_loss_call, with_class_weights), recompute=True, **SMOOTHED
    ),
    "linear_logp, frozen, in chunks": changed(changed(head_call, frozen), in_chunks),
    "token_stats, temperatures, capped": with_options(changed(stats_call, with_temperatures), **CAPPED),
    "token_stats, logp alone": with_options(partial(stats_call, through=("logp",)), entropy=False, argmax=False),
    "token_stats, all negative": partial(stats_call, shift=-100.0),
    "cross_entropy, smoothed": with_options(partial(cross_entropy_call, reduction="none"), **SMOOTHED, **CAPPED),
    "cross_entropy, divisor": with_options(partial(cross_entropy_call, seed=1), divisor=9),
    "cross_entropy, weighted": weighted_call,
    "cross_entropy, weighted, unreduced": with_options(partial(weighted_call, reduction="none"), **CAPPED),
    "grpo_loss, cispo": with_options(grpo_call, clip="cispo"),
    "z_loss, summed": with_options(partial(z_loss_call, reduction="sum", seed=1), logit_scale=0.5),
    "grpo_loss, unreduced": partial(grpo_call, reduction="none", temperature=0.7, logit_scale=1.5),
    **{
        f"distill_loss, {kind} from logits": with_options(
            partial(distill_call, kind=kind, reduction="none"),
            temperature=2.0,
            teacher_temperature=3.0,
            logit_scale=1.5,
        )
        for kind in KINDS
    },
    **{
        f"distill_loss, {kind} from probabilities": partial(distill_call, kind=kind, teacher_format="probabilities")
        for kind in KINDS
    },
}


def ignore_everything(call):
    if "target" in call.tensors:
        return call.with_tensors(target=torch.full_like(call.tensors["target"], IGNORED))
    return call.with_tensors(mask=torch.zeros_like(call.tensors["mask"]))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("cuts", CUTS)
def test_matches_the_whole_vocabulary(rank, op, cuts):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        call = OPS[op](rank.device, dtype)
        assert_keeps_fp32_accuracy(call, assert_accurate_in_shards(rank, call, cuts))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_option(rank, variant):
    assert_accurate_in_shards(rank, VARIANTS[variant](rank.device, torch.float32), "empty")
    assert_accurate_in_shards(rank, VARIANTS[variant](rank.device, torch.bfloat16), "padded")


@pytest.mark.parametrize("op", OPS)
def test_no_rows_and_no_live_rows(rank, op):
    assert_accurate_in_shards(rank, OPS[op](rank.device, rows=(0,)))
    results = assert_accurate_in_shards(rank, ignore_everything(OPS[op](rank.device)))
    assert not any(result.any() for result in results.values() if result.is_floating_point())


def test_a_jsd_has_two_collectives_even_with_no_live_rows(rank):
    call = distill_call(rank.device, kind="jsd")
    assert_accurate_in_shards(rank, distill_call(rank.device, kind="jsd", rows=(0,)))
    assert_accurate_in_shards(rank, ignore_everything(call))
    call, before = sharded(call, make_shard(rank, vocab_of(call))), collectives_so_far()
    call.run()
    assert collectives_so_far() == before + 2


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_small_divergence_keeps_its_digits(rank, kind):
    call = near_call(rank.device, torch.float32, kind=kind, reduction="none", distance=1e-3)
    for cuts in CUTS:
        losses = assert_accurate_in_shards(rank, call, cuts)["output"]
        torch.testing.assert_close(losses.double(), call.truth()["output"], rtol=1e-2, atol=0)


@pytest.mark.parametrize("op", ["linear_token_stats", "token_stats"])
def test_a_tie_between_ranks_goes_to_the_lowest_token(rank, op):
    call = OPS[op](rank.device, torch.float32)
    scores = call.tensors["bias" if op in HEADS else "logits"]
    scores[..., [500, 300, 77, 70]] = 50.0
    if op in HEADS:
        call.tensors["weight"][[500, 300, 77, 70]] = 0
    assert set(assert_accurate_in_shards(rank, call)["argmax"].unique().tolist()) == {-1, 70}


@pytest.mark.parametrize("op", ["linear_token_stats", "linear_cross_entropy", "token_stats", "cross_entropy"])
def test_a_rank_may_hold_only_banned_tokens(rank, op):
    call = OPS[op](rank.device, torch.float32).with_options(**(SMOOTHED if "cross_entropy" in op else {}))
    call.tensors["bias" if op in HEADS else "logits"][..., :77] = -math.inf
    target = call.tensors["target"]
    assert_accurate_in_shards(rank, call.with_tensors(target=target.where(target < 0, target.clamp(min=77))))


@pytest.mark.parametrize("op", OPS)
def test_forward_has_one_collective_and_backward_one_for_the_hidden_gradient(rank, op):
    whole = OPS[op](rank.device)
    for differentiable in [("hidden",), ("weight",)] if op in HEADS else [("logits",)]:
        call = replace(sharded(whole, make_shard(rank, vocab_of(whole))), differentiable=differentiable)
        leaves, before = call.leaves(), collectives_so_far()
        output = call.function(**leaves, **call.options)
        assert collectives_so_far() == before + 1
        call.differentiate(output, leaves)
        assert collectives_so_far() == before + 1 + ("hidden" in differentiable)


@pytest.mark.parametrize("op", HEADS)
@pytest.mark.parametrize("recompute", [True, None])
def test_the_caller_may_reduce_the_hidden_gradient(rank, op, recompute):
    call = HEADS[op](rank.device, torch.float32).with_options(recompute=recompute)
    shard = make_shard(rank, vocab_of(call), "empty", reduce_hidden_grad=False)
    before = collectives_so_far()
    results = sharded(call, shard).run()
    assert collectives_so_far() == before + 1
    dist.all_reduce(results["hidden"])
    assert_accurate(call, assemble(rank, shard, results))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("op", ["linear_cross_entropy", "cross_entropy"])
def test_two_groups_work_on_different_tokens(rank, op):
    group, _ = dist.new_subgroups(2)
    call = OPS[op](rank.device, torch.float32, vocab=512, seed=rank.index // 2)
    shard = arcweld.VocabShard(group, rank.index % 2 * 256, 256, 512)
    expected = sharded(call.with_tensors(**call.run()), shard).tensors
    for name, result in sharded(call, shard).run().items():
        torch.testing.assert_close(result, expected[name])


@pytest.mark.parametrize("op", ["linear_logp", "token_stats"])
def test_a_target_in_the_padding_is_out_of_range(rank, op):
    whole = OPS[op](rank.device)
    whole.tensors["target"][0, 0] = vocab_of(whole)
    call = sharded(whole, make_shard(rank, vocab_of(whole), "padded"))
    with arcweld.checked(), pytest.raises(IndexError, match=re.escape("target must be in [0, 517)")):
        call.run()
    if rank.device.type == "cuda":
        results = call.run()
        assert results["output" if op in HEADS else "logp"].isnan().nonzero().tolist() == [[0, 0]]
        assert not any(results[name].isnan().any() for name in call.differentiable)


@pytest.mark.parametrize("op", OPS)
def test_refuses_a_tensor_of_another_size_than_the_shard(rank, op):
    call = OPS[op](rank.device)
    with pytest.raises(ValueError, match=rf"{op}: (weight|logits) must have shard\.size = \d+ in dimension"):
        call.with_options(shard=make_shard(rank, vocab_of(call), "padded")).forward()
    with pytest.raises(TypeError, match=f"{op}: shard must be a VocabShard or None, but is ProcessGroup"):
        call.with_options(shard=dist.group.WORLD).forward()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("op", OPS)
def test_compiles_whole(rank, op):
    torch.compiler.reset()
    shard = make_shard(rank, 517)
    first, second = (sharded(OPS[op](rank.device, rows=(rows,)), shard) for rows in (13, 21))
    compiled = torch.compile(first.function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(first.run(compiled), first.run())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(second.run(compiled), second.run())
