"""`linear_token_stats`' `ids`, `support`, `top_k`, `mean_logit` and `collision`."""

import math
from dataclasses import replace

import pytest
import torch

import arcweld
from harness.calls import assert_same_bits, relative_error
from harness.confident import ROWS, lead_in_head
from harness.ops.head import frozen, head_with_logits, in_chunks
from harness.ops.head_stats import DIFFERENTIABLE, EVERYTHING, judge, lists_call, support_call
from harness.tokens import IGNORED, peak_extra_bytes

CAPPED = {"temperature": 1.3, "logit_scale": 2.0, "softcap": 30.0}
LISTS = {"ids": {}, "ids and top": {"top_k": 7}, "support": {"support": 12}, "all": {"support": 12, "top_k": 7}}
every_mix = pytest.mark.parametrize("lists", LISTS.values(), ids=LISTS)


def check(call):
    results = call.run()
    judge(call, results)
    return results


def forward(call):
    return replace(call, differentiable=()).run()


def from_logits(device, logits, dtype=torch.float32, target=0, **arguments):
    hidden, weight = head_with_logits(device, dtype, logits)
    lists = {name: torch.tensor([arguments.pop(name)], device=device) for name in {"ids", "support"} & arguments.keys()}
    target = torch.tensor([target], device=device)
    return arcweld.linear_token_stats(hidden, weight.requires_grad_(), target, **lists, **arguments), weight


@every_mix
@pytest.mark.parametrize("options", [{}, CAPPED], ids=["plain", "capped"])
def test_options(device, dtype, lists, options, recompute):
    check(
        lists_call(device, dtype, vocab=2500, bias=bool(options), **lists).with_options(recompute=recompute, **options)
    )


@pytest.mark.parametrize("support", [None, 12])
@pytest.mark.parametrize("through", DIFFERENTIABLE)
def test_a_gradient_through_one_field_alone(device, through, support):
    check(lists_call(device, torch.float32, support=support, top_k=4, through=(through,)).with_options(**CAPPED))


@pytest.mark.parametrize("through", [("logp",), ("logp", "entropy")], ids="+".join)
@pytest.mark.parametrize("ids", [None, 5])
def test_a_frozen_weight_whose_logits_do_not_fit(device, ids, through):
    check(in_chunks(frozen(lists_call(device, ids=ids, through=through))))


def test_worked_example(device):
    logits = [math.log(p) for p in (0.125, 0.5, 0.125, 0.25)]
    stats, _ = from_logits(device, logits, ids=[3, -1, 1, 3], top_k=3, mean_logit=True, collision=True)
    assert stats.ids_logp.exp().tolist() == [pytest.approx([0.25, 1, 0.5, 0.25])]
    assert stats.top_ids.tolist() == [[1, 3, 0]]
    assert stats.top_logp.exp().tolist() == [pytest.approx([0.5, 0.25, 0.125])]
    assert stats.mean_logit.item() == pytest.approx(sum(logits) / 4)
    assert stats.collision.exp().item() == pytest.approx(0.34375)
    assert not stats.mean_logit.requires_grad
    assert not stats.collision.requires_grad

    within, _ = from_logits(device, logits, ids=[3, 1], support=[-1, 3, 0, 3])
    assert within.logp.exp().item() == pytest.approx(1 / 3)
    assert within.lse.exp().item() == pytest.approx(0.375)
    assert within.ids_logp.exp().tolist() == [pytest.approx([2 / 3, 0])]
    assert torch.equal(within.entropy, stats.entropy)


@pytest.mark.parametrize("support", [None, 12])
@pytest.mark.parametrize("rows", [(40,), (3, 50)], ids=["few", "many"])
def test_what_else_is_asked_for_changes_no_bits(device, rows, support):
    call = lists_call(device, rows=rows, vocab=2500, support=support, top_k=7).with_options(softcap=10.0)
    everything = call.run()
    nothing = dict.fromkeys(EVERYTHING, False) | {"top_k": 0, "softcap": 10.0}
    bare = replace(call, tensors={name: t for name, t in call.tensors.items() if name != "ids"}, options=nothing)
    for fewer in [
        bare,
        replace(call, options=nothing),
        bare.with_options(top_k=7),
        *(bare.with_options(**{name: True}) for name in EVERYTHING),
    ]:
        results = forward(fewer)
        assert_same_bits(results, {name: everything[name] for name in results})
    kept = call.with_options(recompute=False).run()
    assert all(torch.equal(kept[name], everything[name]) for name in forward(call))


def test_a_token_has_one_log_prob_under_every_name(device, dtype):
    call = lists_call(device, dtype, ids=None, top_k=6, vocab=2500)
    target, top = call.tensors["target"], forward(call)
    stats = forward(call.with_tensors(ids=torch.cat([target.unsqueeze(-1), top["top_ids"]], -1)))
    assert torch.equal(stats["ids_logp"], torch.cat([stats["logp"].unsqueeze(-1), top["top_logp"]], -1))
    assert torch.equal(top["top_ids"][..., 0], top["argmax"])


@every_mix
def test_a_row_has_the_same_bits_in_any_batch(gpu, dtype, lists):
    call = lists_call(gpu, dtype, rows=(700,), vocab=50_001, **lists)
    whole = forward(call)
    for rows in (slice(5, 6), slice(100, 160), slice(300, 700)):
        by_row = {name: t[rows] for name, t in call.tensors.items() if name not in ("weight", "bias")}
        assert_same_bits(forward(call.with_tensors(**by_row)), {name: t[rows] for name, t in whole.items()})


def test_a_supports_padding_and_order_change_no_bits(device):
    call = support_call(device, support=70)
    padded = torch.nn.functional.pad(call.tensors["support"].flip(-1), (3, 600), value=-1)
    assert_same_bits(call.with_tensors(support=padded).run(), call.run())


@pytest.mark.parametrize("support", [[1, 2], [-1, -1]], ids=["outside", "empty"])
def test_a_token_outside_the_support_has_no_probability_and_no_gradient(device, support):
    stats, weight = from_logits(device, [1.0, 2.0, 3.0, 4.0], ids=[3], support=support)
    assert stats.logp.item() == stats.ids_logp.item() == -math.inf
    (stats.logp + stats.ids_logp).backward()
    assert not weight.grad.any()


def test_a_support_of_one_is_certain(device, dtype):
    stats, weight = from_logits(device, [1.0, 2.0, 3.0], dtype, ids=[0, 0], support=[0], entropy=False)
    assert stats.logp.item() == 0
    (stats.logp + 0.3 * stats.ids_logp).sum().backward()
    assert not weight.grad.any()


def test_a_support_alone_reads_no_other_row_of_the_weight(device):
    call = support_call(device, rows=(20,))
    weight, support = call.tensors["weight"], call.tensors["support"]
    unlisted = torch.ones(len(weight), 1, dtype=torch.bool, device=device).index_fill(0, support[support >= 0], False)
    poisoned = call.with_tensors(weight=weight.masked_fill(unlisted, torch.nan))
    assert_same_bits(poisoned.run(), call.run())
    # The entropy is NaN, and without a gradient of its own it stays out of backward.
    results = poisoned.with_options(entropy=True).run()
    assert results.pop("entropy").isnan().any()
    assert_same_bits(results, call.run())


@pytest.mark.parametrize("make", [lists_call, support_call])
def test_thousands_of_rows_may_name_one_id(device, make):
    call = make(device, torch.float32, rows=(6000,), width=16, vocab=40)
    call.tensors["support" if make is support_call else "ids"][:, -1] = 7
    assert_same_bits(check(call), call.run())


@pytest.mark.parametrize("name", ["ids", "support"])
def test_long_lists(device, name):
    check(lists_call(device, rows=(9,), vocab=3000, **{name: 5000}))


@pytest.mark.parametrize(("top_k", "vocab"), [(1, 9000), (32, 40_000), (256, 45_000), (256, 256)])
def test_top_k_of_long_and_short_vocabularies(device, top_k, vocab):
    check(lists_call(device, rows=(20,), width=16, vocab=vocab, ids=None, top_k=top_k))


ORDERS = {
    "equal": lambda ids: 0 * ids,
    "rising": lambda ids: ids / 1024,
    "falling": lambda ids: -ids / 1024,
    "few values": lambda ids: ids * 7 % 5,
    "few allowed": lambda ids: torch.where(ids % 9001 == 17, 0, -math.inf),
    # Nothing that a GPU samples tells it anything, so its lists overflow.
    "hidden from samples": lambda ids: torch.where((ids % 23 == 0) | (ids % 11 == 0), -9, ids * 7919 % 1009 / 256),
}


@pytest.mark.parametrize("top_k", [8, 100])
@pytest.mark.parametrize("order", ORDERS)
def test_top_k_is_exact_in_any_order_with_the_lower_id_first(device, order, top_k):
    bias = ORDERS[order](torch.arange(30_000.0, device=device))
    hidden, weight = (torch.zeros(rows, 8, device=device, dtype=torch.bfloat16) for rows in (3, len(bias)))
    stats = arcweld.linear_token_stats(hidden, weight, torch.tensor([17] * 3, device=device), bias, top_k=top_k)
    expected = bias.argsort(descending=True, stable=True)[:top_k].expand(3, -1)
    assert torch.equal(stats.top_ids, expected)
    torch.testing.assert_close(stats.top_logp, bias.double().log_softmax(0)[expected].float())


@every_mix
def test_banned_tokens(device, lists):
    call = lists_call(device, **lists).with_options(softcap=10.0)
    call.tensors["bias"][::3] = -math.inf
    results = check(call)
    assert results["ids_logp"].isneginf().any()
    assert results["mean_logit"][call.tensors["target"] != IGNORED].isneginf().all()


@pytest.mark.parametrize("lead", [12.0, 25.0])
@pytest.mark.parametrize("is_target", [True, False])
@pytest.mark.parametrize(("through", "support"), [("ids_logp", None), ("ids_logp", 40), ("top_logp", None)])
def test_a_nearly_certain_token_keeps_its_relative_accuracy(device, dtype, through, support, is_target, lead):
    call = lists_call(device, dtype, rows=(ROWS,), deviation=1.0, bias=False, ids=2, support=support, top_k=1)
    lead_in_head(call, lead)
    certain = call.tensors["target"].clamp(min=0)
    call.tensors["ids"][:] = certain.unsqueeze(-1)
    if support:
        call.tensors["support"][:, 0] = certain
    if not is_target:
        call = call.with_tensors(target=(certain + 1) % 517)
    call = replace(call, upstream={through: call.upstream[through]})
    results, truth = call.run(), call.truth()
    for name in ("ids_logp", "top_logp", "collision"):
        torch.testing.assert_close(results[name].double(), truth[name], rtol=1e-3, atol=1e-15)
    # fp16 has no such small numbers.
    for name in ("hidden", "weight") if dtype != torch.float16 else ():
        assert relative_error(results[name], truth[name]) < (1e-3 if dtype == torch.float32 else 1e-2), name


def test_terms_that_cancel_are_rounded_only_afterwards(device, recompute):
    """The gradient of a KL over the listed tokens, from a teacher that is very close."""
    call = lists_call(device, rows=(30,), vocab=8, ids=8, through=("ids_logp",)).with_options(recompute=recompute)
    call.tensors["ids"][:] = torch.arange(8)
    teacher = forward(call)["ids_logp"].exp() * (1 + 0.01 * call.upstream["ids_logp"])
    call = call.with_inputs(upstream_ids_logp=teacher)
    results, truth = call.run(), call.truth()
    assert all(relative_error(results[name], truth[name]) < 1e-2 for name in ("hidden", "weight"))


@every_mix
def test_ignored_tokens_and_padding_may_hold_anything(device, lists):
    call = lists_call(device, **lists)
    expected = call.run()
    ignored = call.tensors["target"] == IGNORED
    assert not expected["ids_logp"][ignored].any()
    call.upstream["ids_logp"][call.tensors["ids"] < 0] = torch.nan
    call.tensors["hidden"][ignored] = torch.nan
    for name in call.tensors.keys() & {"ids", "support"}:
        call.tensors[name][ignored] = IGNORED
    assert_same_bits(call.run(), expected)


def test_a_row_of_nan_has_no_likeliest_tokens(device):
    call = lists_call(device, rows=(3,), top_k=4)
    call.tensors["hidden"][1, 0] = torch.nan
    stats = forward(call)
    assert (stats["top_ids"] < 0).all(-1).tolist() == stats["top_logp"].isnan().all(-1).tolist() == [False, True, False]


BAD_IDS = pytest.mark.parametrize("bad", [-2, 517, 2**32 + 1])
BAD_LISTS = pytest.mark.parametrize(("name", "support"), [("ids", None), ("ids", 12), ("support", 12)])


@BAD_IDS
@BAD_LISTS
def test_an_id_out_of_range_raises_on_the_cpu_and_when_checked(device, name, support, bad):
    call = lists_call(device, rows=(9,), support=support)
    call.tensors[name][4, 2] = bad
    message = rf"linear_token_stats: {name} must be in \[0, 517\) or be -1 for padding, but has {bad} for token 4"
    with arcweld.checked(), pytest.raises(IndexError, match=message):
        call.forward()


@BAD_IDS
@BAD_LISTS
@pytest.mark.parametrize("is_dense", [True, False])
def test_an_id_out_of_range_spoils_only_its_row_on_a_gpu(gpu, name, support, bad, is_dense):
    call = lists_call(gpu, rows=(9,), support=support, top_k=3) if is_dense else support_call(gpu, rows=(9,))
    call = call.with_tensors(target=call.tensors["target"].clamp(min=0)).with_options(ignore_index=-1)
    expected = call.with_tensors(target=call.tensors["target"].index_fill(0, torch.tensor(4, device=gpu), -1)).run()
    call.tensors[name][4, 2] = bad
    results = call.run()
    for key in results.keys() - call.differentiable:
        if results[key].is_floating_point():
            assert results[key][4].isnan().all(), key
            results[key][4] = 0
    assert_same_bits(results, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_k": 257}, ValueError, r"top_k must be in \[0, 256\], but is 257"),
        ({"top_k": -1}, ValueError, r"top_k must be in \[0, 256\], but is -1"),
        ({"top_k": 41}, ValueError, "top_k must be at most V = 40, but is 41"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"collision": 1}, TypeError, "collision must be"),
        ({"ids": [1, 2]}, TypeError, "ids must be a"),
        ({"ids": torch.zeros(9, 2)}, TypeError, "ids must"),
        ({"ids": torch.zeros(9, dtype=torch.int64)}, ValueError, r"ids must have shape \[\.\.\., K\]"),
        ({"support": torch.zeros(8, 2, dtype=torch.int64)}, ValueError, "support must have shape"),
        ({"support": torch.tensor(0).expand(9, 2**20 + 1)}, ValueError, "of support must be at most 1048576"),
    ],
)
def test_bad_arguments(arguments, error, message):
    call = lists_call("cpu", rows=(9,), vocab=40, ids=None)
    with pytest.raises(error, match=f"linear_token_stats: .*{message}"):
        arcweld.linear_token_stats(**call.tensors, **arguments)


@pytest.mark.huge
@pytest.mark.parametrize("lists", [{"ids": 64, "top_k": 32}, {"ids": None, "support": 512, "through": ("logp",)}])
def test_a_real_vocabulary(gpu, lists):
    call = lists_call(gpu, rows=(1200,), width=512, vocab=151_936, **lists)
    assert_same_bits(check(call), call.run())
    assert peak_extra_bytes(call.forward) <= call.tensors["hidden"].nbytes + 1200 * (24 << 10)
