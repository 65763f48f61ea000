"""What is particular to the head in `linear_cross_entropy`. `tests/test_reductions.py` has its reductions."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.head import head_loss_call, with_class_weights
from harness.tokens import IGNORED, assert_right

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "only smoothing": {"label_smoothing": 1.0},
    "z_loss": {"z_loss": 0.05},
    "capped": {"z_loss": 0.01, "softcap": 5.0},
    "all": {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 1.5, "softcap": 30.0},
}


@pytest.mark.parametrize(("rows", "reduction"), [((40,), "mean"), ((3, 50), "none")], ids=["few", "many"])
@pytest.mark.parametrize("options", OPTIONS)
def test_options(device, dtype, options, rows, reduction, recompute):
    call = head_loss_call(device, dtype, rows=rows, reduction=reduction, vocab=2500, bias=options != "plain")
    call = call.with_options(recompute=recompute, **OPTIONS[options])
    assert_right(call)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_agrees_with_pytorch(device, reduction, label_smoothing):
    def pytorch(hidden, weight, target, bias, **options):
        return functional.cross_entropy(functional.linear(hidden, weight, bias), target, **options)

    call = head_loss_call(device, torch.float32, rows=(150,), reduction=reduction)
    call.tensors["target"].clamp_(min=0)
    assert_accurate(replace(call, reference=pytorch).with_options(label_smoothing=label_smoothing, ignore_index=0))


@pytest.mark.parametrize("options", ["plain", "capped", "all"])
def test_class_weights(device, dtype, options, recompute):
    call = with_class_weights(head_loss_call(device, dtype, vocab=1200, bias=options == "all"))
    call = call.with_options(recompute=recompute, **OPTIONS[options])
    if options == "all":
        call.tensors["bias"][1100:] = -math.inf
        call.tensors["target"].clamp_(max=1099)
    assert_right(call)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1, 1.0])
def test_class_weights_mean_what_pytorchs_do(device, label_smoothing):
    def pytorch(hidden, weight, target, bias, class_weight, **options):
        return functional.cross_entropy(functional.linear(hidden, weight, bias), target, class_weight, **options)

    call = with_class_weights(head_loss_call(device, torch.float32, rows=(150,)))
    assert_accurate(replace(call, reference=pytorch).with_options(label_smoothing=label_smoothing))


def test_a_plain_loss_is_minus_the_log_prob(device):
    call = head_loss_call(device, reduction="none")
    assert torch.equal(call.forward(), -arcweld.linear_logp(**call.tensors))


@pytest.mark.parametrize(("deviation", "shift"), [(0.01, 0), (12, 0), (3, 60), (3, -60)])
def test_flat_peaked_shifted_and_negative_logits(device, dtype, deviation, shift, recompute):
    call = head_loss_call(device, dtype, deviation=deviation, reduction="none")
    call = call.with_options(label_smoothing=0.1, z_loss=1e-3, recompute=recompute)
    call.tensors["bias"].add_(shift)
    assert_accurate(call)


@pytest.mark.parametrize("softcap", [None, 10.0])
def test_smoothing_spreads_over_the_tokens_that_are_not_banned(device, dtype, softcap, recompute):
    call = head_loss_call(device, dtype, vocab=1200, reduction="none")
    call = call.with_options(label_smoothing=0.3, z_loss=0.01, softcap=softcap, recompute=recompute)
    target, bias = call.tensors["target"], call.tensors["bias"]
    bias[517:] = -math.inf
    target.clamp_(max=516)
    results = call.run()
    assert not results["weight"][517:].any()
    assert not results["bias"][517:].any()
    narrow = call.with_tensors(weight=call.tensors["weight"][:517], bias=bias[:517])
    assert_accurate(narrow, results | {name: results[name][:517] for name in ("weight", "bias")})

    target[0, 0] = 600
    results = call.run()
    assert results.pop("output")[0, 0] == math.inf
    assert all(result.isfinite().all() for result in results.values())

    bias.fill_(-math.inf)
    assert not any(result.isnan().any() for result in call.run().values())


def test_an_ignored_row_adds_nothing_even_if_nan(device, dtype, recompute):
    call = head_loss_call(device, dtype).with_options(recompute=recompute, **OPTIONS["all"] | {"softcap": None})
    clean = call.run()
    call.tensors["hidden"][call.tensors["target"] == IGNORED] = math.nan
    assert_same_bits(call.run(), clean)


def test_a_scaled_fp16_loss_has_accurate_gradients(device, recompute):
    call = head_loss_call(device, torch.float16, vocab=20_000, deviation=1)
    call = call.with_options(divisor=2.0**22, label_smoothing=0.1, recompute=recompute)
    assert_accurate(replace(call, upstream=torch.tensor(2.0**24, device=device)))


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_an_overflowed_loss_scale_shows_in_the_gradients(device, poison, recompute):
    call = head_loss_call(device, torch.float16).with_options(recompute=recompute)
    results = replace(call, upstream=torch.tensor(poison, device=device)).run()
    assert not any(results[name].isfinite().all() for name in call.differentiable)
