"""`linear_token_stats` with listed ids, a support, the likeliest tokens, the mean logit and the collision."""

from dataclasses import replace
from functools import partial

import torch

import arcweld
from harness.calls import assert_accurate, changed, with_options
from harness.ops.head import head_op, head_stats_call
from harness.tokens import Draw, with_temperatures

DIFFERENTIABLE = ("logp", "lse", "entropy", "ids_logp", "top_logp")
EVERYTHING = {"entropy": True, "argmax": True, "mean_logit": True, "collision": True}


def id_lists(draw, target, vocab, size):
    """Random ids, a third of them padding. Token 0 is in many rows, and the target mostly comes first."""
    chance = draw.uniform(*target.shape, size)
    ids = (draw.uniform(*chance.shape) * vocab).long().clamp(max=vocab - 1)
    ids = ids.masked_fill(chance < 0.1, 0).masked_fill(chance > 0.67, -1)
    ids[..., :1] = torch.where(chance[..., :1] < 0.9, target.clamp(min=0).unsqueeze(-1), ids[..., :1])
    return ids


def lists_call(device, dtype=torch.bfloat16, *, ids=5, support=None, top_k=0, through=DIFFERENTIABLE, seed=0, **sizes):
    """`ids` and `support` are their sizes, or None. Gradients arrive for those of `through` that there are."""
    call, draw = head_stats_call(device, dtype, seed=seed, **sizes), Draw(device, seed + 300)
    target, vocab = call.tensors["target"], len(call.tensors["weight"])
    top_k = min(top_k, vocab)
    lists = {
        name: id_lists(draw, target, vocab, k) for name, k in (("ids", ids), ("support", support)) if k is not None
    }
    if len(lists) == 2:
        shared = min(ids, support) // 2
        lists["ids"][..., ids - shared :] = lists["support"][..., support - shared :]
    upstream = dict(call.upstream)
    if ids is not None:
        upstream["ids_logp"] = draw.normal(*target.shape, ids)
    if top_k > 0:
        upstream["top_logp"] = draw.normal(*target.shape, top_k)
    upstream = {name: gradient for name, gradient in upstream.items() if name in through}
    return replace(call.with_tensors(**lists), upstream=upstream, options=EVERYTHING | {"top_k": top_k})


def support_call(device, dtype=torch.bfloat16, *, support=12, **sizes):
    """No dense product runs."""
    call = lists_call(device, dtype, support=support, through=("logp", "lse", "ids_logp"), **sizes)
    return replace(call, options={"entropy": False})


def _reference_at(top_ids, *, top_k, **arguments):
    whole = arguments | {"ids": top_ids.to(arguments["target"].device), "support": None}
    top_logp = arcweld.reference.linear_token_stats(**whole).ids_logp
    return replace(arcweld.reference.linear_token_stats(**arguments), top_ids=whole["ids"], top_logp=top_logp)


def with_its_own_top(call, results):
    """Asserts that `top_ids` are the likeliest, but for ties in fp32. Returns a call whose reference has the same.

    Plain PyTorch's rounded logits would pick others, and its error would then excuse any gradient.
    """
    if "top_ids" not in results:
        return call
    ours = results["top_ids"]
    pinned = replace(call, reference=partial(_reference_at, ours))
    true, at_ours = (replace(each, differentiable=()).truth() for each in (call, pinned))
    torch.testing.assert_close(at_ours["top_logp"], true["top_logp"], rtol=1e-6, atol=1e-5)
    assert torch.equal(ours < 0, true["top_ids"] < 0)
    ordered = ours.sort(-1).values
    assert ((ordered.diff(dim=-1) > 0) | (ordered[..., 1:] < 0)).all()
    assert (results["top_logp"][..., 1:] <= results["top_logp"][..., :-1]).all()
    return pinned


def assert_fp32_statistics(results, truth):
    for name in results.keys() & {*DIFFERENTIABLE, "mean_logit", "collision"}:
        torch.testing.assert_close({name: results[name].double()}, {name: truth[name]}, rtol=1e-5, atol=2e-4)
    for name in results.keys() & {"logp", "ids_logp", "top_logp"}:
        assert (results[name] <= 0).all(), name


def judge(call, results):
    call = with_its_own_top(call, results)
    assert_fp32_statistics(results, assert_accurate(call, results))


_op = partial(head_op, row_arguments=("hidden", "target", "temperature", "ids", "support"), judge=judge)
OPS = [
    _op(
        "linear_token_stats_lists",
        changed(partial(lists_call, top_k=3), with_temperatures),
        # From 392 tokens on, the best 3 start from a sample.
        tile_edges={"rows": (37, 149), "vocab": (8, 192, 392), "ids": (1, 32), "top_k": (32, 64, 255)},
    ),
    _op(
        "linear_token_stats_support",
        with_options(support_call, temperature=0.7),
        tile_edges={"rows": (37,), "width": (8, 256, 1024), "support": (1, 32, 128, 1536)},
    ),
]
