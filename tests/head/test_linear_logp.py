"""What `linear_logp` computes."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error, run_on_threads
from harness.ops.head import head_call, head_with_logits

OPTIONS = {
    "plain": {},
    "temperature": {"temperature": 0.7},
    "logit_scale": {"logit_scale": 0.25},
    "softcap": {"softcap": 5.0},
    "slack softcap": {"softcap": 1e4},
    "all": {"temperature": 1.3, "logit_scale": 2.0, "softcap": 30.0},
}


def first_logp(hidden, weight, **options):
    return arcweld.linear_logp(hidden, weight, torch.tensor([0], device=hidden.device), **options).item()


@pytest.mark.parametrize("bias", [False, True], ids=["no bias", "bias"])
@pytest.mark.parametrize("options", OPTIONS)
def test_options(device, dtype, options, bias):
    call = head_call(device, dtype, width=256, vocab=2500, bias=bias).with_options(**OPTIONS[options])
    results = call.run()
    truth = assert_accurate(call, results)
    assert (results["output"] - truth["output"]).abs().max() < 2e-4


@pytest.mark.parametrize(("deviation", "shift"), [(0.01, 0), (12, 0), (3, 60), (3, -60)])
def test_flat_peaked_shifted_and_negative_logits(device, dtype, deviation, shift):
    call = head_call(device, dtype, deviation=deviation)
    assert_accurate(call.with_tensors(bias=call.tensors["bias"].float() + shift))


@given(
    rows=st.lists(st.integers(2, 9), min_size=2, max_size=3).map(tuple),
    width=st.integers(8, 140) | st.sampled_from([8, 64, 136]),
    vocab=st.integers(16, 900),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    options=st.sampled_from(list(OPTIONS.values())),
    bias=st.booleans(),
)
def test_any_shape(device, rows, width, vocab, dtype, options, bias):
    assert_accurate(head_call(device, dtype, rows=rows, width=width, vocab=vocab, bias=bias).with_options(**options))


def test_a_bias_of_another_dtype(device, dtype):
    call = head_call(device, dtype)
    for bias_dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        leaves = call.with_tensors(bias=call.tensors["bias"].to(bias_dtype)).leaves()
        logp = arcweld.linear_logp(**leaves)
        logp.backward(call.upstream)
        truth = call.with_tensors(bias=leaves["bias"]).truth()
        assert (logp - truth["output"]).abs().max() < 2e-4
        assert leaves["bias"].grad.dtype == bias_dtype
        assert relative_error(leaves["bias"].grad, truth["bias"]) < torch.finfo(torch.bfloat16).eps


def test_int32_targets_and_another_ignore_index(device):
    call = head_call(device)
    target = call.tensors["target"]
    spare = next(token for token in range(517) if token not in target)
    other = call.with_tensors(target=target.masked_fill(target == -100, spare).int()).with_options(ignore_index=spare)
    assert_same_bits(other.run(), call.run())


def test_no_width_leaves_the_bias(device, dtype):
    assert_accurate(head_call(device, torch.float32, width=0))
    assert head_call(device, dtype, width=0, bias=False).forward()[0, 0].item() == pytest.approx(-math.log(517))


def test_one_token_in_the_vocabulary_is_certain(device, dtype):
    assert not any(result.any() for result in head_call(device, dtype, vocab=1).run().values())


def test_a_tile_tail_is_not_a_logit_of_zero(device, dtype):
    assert first_logp(*head_with_logits(device, dtype, [-20.0] * 129)) == pytest.approx(-4.8598, abs=1e-4)


def test_a_capped_tile_tail_is_not_a_logit(device, dtype):
    head = head_with_logits(device, dtype, [-100.0] * 5)
    assert first_logp(*head, softcap=30.0) == pytest.approx(-1.6094, abs=1e-4)


def test_logits_are_not_rounded(device, dtype):
    head = head_with_logits(device, dtype, [20.0, 20.0], [0.06, 0.0])
    assert first_logp(*head) == pytest.approx(-0.6636, abs=1e-4)


@pytest.mark.parametrize("logit", [2.0**24, -(2.0**24), 2.0**100])
def test_the_maximum_is_subtracted_first(device, logit):
    hidden, weight = head_with_logits(device, torch.bfloat16, [logit, logit])
    bias = torch.zeros(2, device=device, requires_grad=True)
    logp = arcweld.linear_logp(hidden, weight, torch.tensor([0], device=device), bias, temperature=0.7)
    logp.backward()
    assert logp.item() == pytest.approx(-math.log(2))
    assert bias.grad.tolist() == pytest.approx([0.5 / 0.7, -0.5 / 0.7])


def test_each_row_weighs_its_own_upstream_gradient(device, dtype):
    call = head_call(device, dtype, rows=(4,))
    call = call.with_tensors(hidden=call.tensors["hidden"][:1].repeat(4, 1), target=torch.full((4,), 5, device=device))
    call = replace(call, upstream=torch.arange(4.0, device=device))
    results = call.run()
    assert_accurate(call, results)
    assert not results["hidden"][0].any()
    torch.testing.assert_close(results["hidden"][2], 2 * results["hidden"][1])


def test_gradients_are_summed_across_slabs_in_fp32(device):
    # With this many tokens no back end's slab is wider than `stride`, so each of the 1,024 ones has a slab of its own.
    tokens, stride = (1, 2048) if device.type == "cpu" else (10_240, 8192)
    vocab = 1024 * stride
    hidden = torch.zeros(tokens, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.zeros(vocab, 8, device=device, dtype=torch.bfloat16)
    weight[::stride, 0] = 1
    target = torch.full((tokens,), -100, device=device)
    target[0] = 1
    (-vocab * arcweld.linear_logp(hidden, weight, target)).sum().backward()
    assert hidden.grad[0, 0].item() == 1024


def test_fp16_gradients_of_a_large_mean_do_not_underflow(device):
    call = head_call(device, torch.float16, vocab=20_000, deviation=0.1, bias=False)
    call = call.with_tensors(bias=torch.zeros(20_000, device=device))
    call = replace(call, upstream=torch.full_like(call.upstream, 2.0**-20), differentiable=("bias",))
    untargeted = torch.ones(20_000, dtype=torch.bool, device=device)
    untargeted[call.tensors["target"].clamp(min=0)] = False
    assert relative_error(call.run()["bias"][untargeted], call.truth()["bias"][untargeted]) < 1e-3


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_an_overflowed_upstream_gradient_shows_and_spares_other_rows(device, poison):
    call = head_call(device, torch.float16, rows=(20,))
    clean = call.run()
    call.upstream[1] = poison
    results = call.run()
    assert not results["weight"].isfinite().all()
    assert not results["hidden"][1].isfinite().any()
    torch.testing.assert_close(results["hidden"][2:], clean["hidden"][2:])


def test_an_ignored_row_adds_nothing_even_if_nan(device, dtype):
    call = head_call(device, dtype)
    ignored = call.tensors["target"] == -100
    dirty = call.with_tensors(hidden=call.tensors["hidden"].masked_fill(ignored[..., None], math.nan))
    results = replace(dirty, upstream=call.upstream.masked_fill(ignored, math.nan)).run()
    assert_same_bits(results, call.run())
    assert not results["output"][ignored].any()
    assert not results["hidden"][ignored].any()


def test_a_wholly_ignored_batch_gives_zeros(device, dtype):
    call = head_call(device, dtype)
    call.run()
    call.tensors["target"].fill_(-100)
    call.tensors["hidden"].fill_(math.nan)
    assert not any(result.any() for result in call.run().values())


def test_nan_in_a_live_row_shows_there_alone(device):
    call = head_call(device, rows=(20,))
    call.tensors["hidden"][1, 5] = math.nan
    for options in ({}, {"softcap": 30.0}):
        assert call.with_options(**options).forward().isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize("softcap", [None, 10.0])
def test_a_bias_of_minus_infinity_bans_tokens(device, dtype, softcap):
    call = head_call(device, dtype, rows=(40,), vocab=1200).with_options(softcap=softcap)
    target, bias = call.tensors["target"], call.tensors["bias"]
    bias[:700] = -math.inf
    bias[701::2] = -math.inf
    target.copy_(700 + 2 * torch.arange(40))
    results = call.run()
    assert_accurate(call, results)
    assert not results["weight"][bias == -math.inf].any()

    target[0] = 3
    results, truth = call.run(), call.truth()
    assert results.pop("output")[0] == -math.inf
    assert all(relative_error(result, truth[name]) < 1e-2 for name, result in results.items())

    bias.fill_(-math.inf)
    results = call.run()
    assert (results.pop("output") == -math.inf).all()
    assert all(result.isfinite().all() for result in results.values())


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    call = head_call("cpu", torch.float32, rows=(700,), width=300, vocab=4500)
    assert_same_bits(run_on_threads(call, 5), run_on_threads(call, 1))
