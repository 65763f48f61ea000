"""What `token_stats` and `cross_entropy` compute."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.loss import cross_entropy_call, stats_call
from harness.tokens import IGNORED, STATS, assert_keeps_fp32_accuracy, with_temperatures

with_or_without_cap = pytest.mark.parametrize("softcap", [None, 10.0])


def one_row(device, logits, target=0, dtype=torch.float32):
    return torch.tensor([logits], device=device, dtype=dtype, requires_grad=True), torch.tensor([target], device=device)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"logit_scale": 0.25},
        {"softcap": 5.0},
        {"softcap": 1e4},
        {"temperature": 1.3, "logit_scale": 2.0, "softcap": 30.0},
    ],
    ids=str,
)
def test_options_of_the_statistics(device, dtype, options):
    call = stats_call(device, dtype, vocab=2500).with_options(**options)
    results = call.run()
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 1.0},
        {"z_loss": 0.05},
        {"softcap": 5.0},
        {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 1.5, "softcap": 30.0},
    ],
    ids=str,
)
def test_options_of_the_loss(device, dtype, options, reduction):
    call = cross_entropy_call(device, dtype, vocab=2500, reduction=reduction).with_options(**options)
    results = call.run()
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


@pytest.mark.parametrize("ignore_index", [IGNORED, 0])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_agrees_with_pytorch(device, reduction, label_smoothing, ignore_index):
    def pytorch(logits, target, **options):
        return functional.cross_entropy(logits, target, **options)

    call = cross_entropy_call(device, torch.float32, rows=(40,), reduction=reduction)
    call.tensors["target"].clamp_(min=ignore_index)
    call = call.with_options(label_smoothing=label_smoothing, ignore_index=ignore_index)
    assert_accurate(replace(call, reference=pytorch))


@with_or_without_cap
@pytest.mark.parametrize("through", STATS)
def test_a_gradient_through_one_field_alone(device, through, softcap):
    assert_accurate(stats_call(device, torch.float32, through=(through,)).with_options(softcap=softcap))


@with_or_without_cap
def test_what_else_is_asked_for_changes_no_bits(device, softcap):
    call = stats_call(device, vocab=5000).with_options(softcap=softcap)
    everything = call.forward()
    for entropy, argmax in [(False, False), (True, False), (False, True)]:
        stats = call.with_options(entropy=entropy, argmax=argmax).forward()
        assert (stats.entropy is not None, stats.argmax is not None) == (entropy, argmax)
        assert all(
            field is None or torch.equal(field, getattr(everything, name)) for name, field in vars(stats).items()
        )
    assert torch.equal(arcweld.cross_entropy(**call.tensors, softcap=softcap, reduction="none"), -everything.logp)


def test_int32_targets_and_another_ignore_index(device):
    for call in (stats_call(device), cross_entropy_call(device)):
        target = call.tensors["target"]
        spare = next(token for token in range(517) if token not in target)
        other = call.with_tensors(target=target.masked_fill(target == IGNORED, spare).int())
        assert_same_bits(other.with_options(ignore_index=spare).run(), call.run())


@with_or_without_cap
@pytest.mark.parametrize("shape", [(3, 11), (3, 1), (1, 11), (), (1,), (1, 1, 1)], ids=str)
def test_a_temperature_broadcasts_to_the_tokens(device, dtype, shape, softcap):
    temperature = torch.linspace(0.4, 2, math.prod(shape), device=device, dtype=dtype).view(shape)
    assert_accurate(stats_call(device, dtype).with_tensors(temperature=temperature).with_options(softcap=softcap))


def test_an_ignored_row_gives_zeros_even_if_nan(device, dtype):
    call = with_temperatures(stats_call(device, dtype))
    clean, ignored = call.run(), call.tensors["target"] == IGNORED
    for tensor in (call.tensors["logits"], call.tensors["temperature"], *call.upstream.values()):
        tensor[ignored] = math.nan
    results = call.run()
    assert_same_bits(results, clean)
    assert (results.pop("argmax")[ignored] == -1).all()
    assert not any(result[ignored].any() for result in results.values())


@pytest.mark.parametrize(
    "ties", [(0, 1), (1, 8), (7, 8), (9, 4096), (16383, 16384), (3000, 50_000), (50_002,)], ids=str
)
def test_argmax_takes_the_lowest_of_equal_logits(device, dtype, ties):
    # The rows are odd, so each starts at another offset within a vector.
    logits = torch.full((8, 50_003), -2.0, device=device, dtype=dtype)
    logits[:, ties] = -1
    stats = arcweld.token_stats(logits, torch.full((8,), 5, device=device), argmax=True)
    assert stats.argmax.tolist() == [ties[0]] * 8


def test_backward_through_the_entropy_alone(device):
    logits, target = one_row(device, [0, math.log(3)])
    entropy = arcweld.token_stats(logits, target).entropy
    entropy.backward()
    assert [entropy.item(), *logits.grad[0].tolist()] == pytest.approx([0.5623, 0.2060, -0.2060], abs=1e-4)


@pytest.mark.parametrize("logit", [2.0**24, -(2.0**24), 2.0**100])
def test_the_maximum_is_subtracted_first(device, logit):
    logits, target = one_row(device, [logit, logit])
    loss = arcweld.cross_entropy(logits, target, logit_scale=0.7)
    loss.backward()
    assert [loss.item(), *logits.grad[0].tolist()] == pytest.approx([math.log(2), -0.35, 0.35])


def test_padding_is_not_a_capped_logit(device, dtype):
    loss = arcweld.cross_entropy(*one_row(device, [-100.0] * 5, dtype=dtype), softcap=30.0)
    assert loss.item() == pytest.approx(1.6094, abs=1e-4)


@pytest.mark.parametrize("softcap", [2.0, 30.0, 55.0])
@pytest.mark.parametrize("seed", [0, 1], ids=["upstream 1", "another upstream"])
def test_a_cap_on_saturated_and_banned_logits(device, dtype, softcap, seed):
    call = cross_entropy_call(device, dtype, vocab=2501, deviation=softcap, seed=seed).with_options(softcap=softcap)
    logits = call.tensors["logits"]
    call.tensors["target"].clamp_(max=2000)
    logits[..., 2001::3] = -math.inf
    logits[0, :, 2003] = math.inf
    results = call.run()
    assert_accurate(call, results)
    assert not results["logits"][logits.isinf()].any()


@with_or_without_cap
@pytest.mark.parametrize("label_smoothing", [0.0, 0.25])
@pytest.mark.parametrize("target", [0, 70_001, 99_999])
def test_the_only_token_that_is_not_banned_is_certain(device, dtype, target, label_smoothing, softcap):
    logits = torch.full((1, 100_000), -math.inf, device=device, dtype=dtype)
    logits[0, target] = 1.5
    options = {"label_smoothing": label_smoothing, "softcap": softcap}
    loss = arcweld.cross_entropy(logits.requires_grad_(), torch.tensor([target], device=device), **options)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@with_or_without_cap
def test_a_banned_target_or_a_wholly_banned_row_gives_no_nan(device, softcap):
    smoothed = cross_entropy_call(device, reduction="none").with_options(label_smoothing=0.1, z_loss=0.01)
    for call, name in [(stats_call(device), "logp"), (smoothed, "output")]:
        logits, target = call.tensors["logits"], call.tensors["target"]
        logits[0, 0, target[0, 0]] = -math.inf
        logits[0, 1] = -math.inf
        results = call.with_options(softcap=softcap).run()
        assert results[name][0, :2].isinf().all()
        assert results["logits"].isfinite().all()
        assert not any(result.isnan().any() for result in results.values())
