"""What `linear_token_stats` computes, and a temperature for each token."""

import math
from dataclasses import replace

import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.head import head_call, head_stats_call, head_with_logits
from harness.tokens import IGNORED, STATS, assert_right, with_temperatures

OPTIONS = {
    "plain": {},
    "scaled": {"temperature": 0.7, "logit_scale": 0.5},
    "capped": {"temperature": 1.3, "logit_scale": 2.0, "softcap": 30.0},
}
# A GPU has a kernel of its own for up to 64 tokens.
few_or_many = pytest.mark.parametrize("rows", [(40,), (3, 50)], ids=["few", "many"])
with_or_without_cap = pytest.mark.parametrize("softcap", [None, 10.0])


@few_or_many
@pytest.mark.parametrize("options", OPTIONS)
def test_options(device, dtype, options, rows, recompute):
    call = head_stats_call(device, dtype, rows=rows, width=128, vocab=2500, bias=options != "plain")
    call = call.with_options(recompute=recompute, **OPTIONS[options])
    assert_right(call)


@with_or_without_cap
@pytest.mark.parametrize("through", [("logp",), ("lse",), ("entropy",), ("logp", "lse")], ids="+".join)
def test_a_gradient_through_some_fields_alone(device, through, softcap, recompute):
    assert_accurate(head_stats_call(device, through=through).with_options(softcap=softcap, recompute=recompute))


@pytest.mark.parametrize(("deviation", "shift"), [(0.01, 0), (12, 0), (3, 60), (3, -60)])
def test_flat_peaked_shifted_and_negative_logits(device, dtype, deviation, shift, recompute):
    call = head_stats_call(device, dtype, deviation=deviation).with_options(recompute=recompute)
    call.tensors["bias"].add_(shift)
    assert_accurate(call)


@few_or_many
@with_or_without_cap
def test_what_else_is_asked_for_changes_no_bits(device, rows, softcap):
    call = head_stats_call(device, rows=rows).with_options(softcap=softcap)
    everything = call.forward()
    for entropy, argmax in [(False, False), (True, False), (False, True)]:
        stats = call.with_options(entropy=entropy, argmax=argmax).forward()
        for name, is_asked in {"logp": True, "lse": True, "entropy": entropy, "argmax": argmax}.items():
            field = getattr(stats, name)
            assert torch.equal(field, getattr(everything, name)) if is_asked else field is None, name
    assert torch.equal(arcweld.linear_logp(**call.tensors, softcap=softcap), everything.logp)


def test_the_result_is_read_by_attribute():
    stats = arcweld.linear_token_stats(**head_call("cpu").leaves())
    assert isinstance(stats, arcweld.TokenStats)
    assert all(getattr(stats, name).requires_grad for name in STATS)
    assert stats.argmax is None
    with pytest.raises(TypeError):
        iter(stats)


def test_backward_through_the_entropy_alone(device, recompute):
    hidden, weight = head_with_logits(device, torch.bfloat16, [0.0, 0.0])
    bias = torch.tensor([0, math.log(3)], device=device, requires_grad=True)
    target = torch.tensor([0], device=device)
    entropy = arcweld.linear_token_stats(hidden, weight, target, bias, recompute=recompute).entropy
    entropy.backward()
    assert entropy.item() == pytest.approx(0.5623, abs=1e-4)
    assert bias.grad.tolist() == pytest.approx([0.2060, -0.2060], abs=1e-4 if recompute else 5e-4)


@pytest.mark.parametrize("logit", [-20.0, 2.0**24, -(2.0**24)])
def test_equal_logits_have_the_greatest_entropy(device, logit):
    head = head_with_logits(device, torch.bfloat16, [logit] * 129)
    stats = arcweld.linear_token_stats(*head, torch.tensor([128], device=device), argmax=True)
    assert [stats.entropy.item(), -stats.logp.item()] == pytest.approx([math.log(129)] * 2, abs=1e-5)
    assert stats.lse.item() == pytest.approx(logit + math.log(129), rel=1e-6)
    assert stats.argmax.item() == 0


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize(
    "ties", [(0, 1), (1, 8), (7, 8), (9, 130), (191, 192), (300, 2049, 50_000), (50_002,)], ids=str
)
def test_argmax_takes_the_lowest_of_equal_logits(device, ties, tokens):
    logits = [-2.0] * 50_003
    for column in ties:
        logits[column] = -1.0
    hidden, weight = head_with_logits(device, torch.bfloat16, logits)
    target = torch.full((tokens,), 5, device=device)
    stats = arcweld.linear_token_stats(hidden.expand(tokens, -1), weight, target, argmax=True)
    assert stats.argmax.tolist() == [ties[0]] * tokens


@few_or_many
def test_an_ignored_row_adds_nothing_even_if_nan(device, dtype, rows, recompute):
    call = with_temperatures(head_stats_call(device, dtype, rows=rows)).with_options(recompute=recompute)
    clean = call.run()
    ignored = call.tensors["target"] == IGNORED
    for tensor in (call.tensors["hidden"], call.tensors["temperature"], *call.upstream.values()):
        tensor[ignored] = math.nan
    results = call.run()
    assert_same_bits(results, clean)
    assert not any(results[name][ignored].any() for name in (*STATS, "hidden"))
    assert (results["argmax"][ignored] == -1).all()


@few_or_many
def test_a_wholly_ignored_batch_gives_zeros(device, rows, recompute):
    call = head_stats_call(device, rows=rows).with_options(recompute=recompute)
    call.tensors["target"].fill_(IGNORED)
    call.tensors["hidden"].fill_(math.nan)
    results = call.run()
    assert (results.pop("argmax") == -1).all()
    assert not any(result.any() for result in results.values())


@few_or_many
def test_nan_in_a_live_row_shows_there_alone(device, rows):
    call = head_stats_call(device, rows=rows)
    call.tensors["hidden"].view(-1, 72)[1, 5] = math.nan
    stats = call.forward()
    for name in STATS:
        assert getattr(stats, name).flatten().isnan().nonzero().tolist() == [[1]], name


@few_or_many
@with_or_without_cap
def test_a_bias_of_minus_infinity_bans_tokens(device, dtype, rows, softcap, recompute):
    call = head_stats_call(device, dtype, rows=rows, vocab=1200).with_options(softcap=softcap, recompute=recompute)
    target, bias = call.tensors["target"], call.tensors["bias"]
    bias[:700] = -math.inf
    bias[701::2] = -math.inf
    target.copy_(700 + 2 * (target % 250))
    target.view(-1)[0] = 3
    results = call.run()
    assert_accurate(call, results)
    assert results["logp"].view(-1)[0] == -math.inf
    assert not results["weight"][4:700].any()

    bias.fill_(-math.inf)
    results = call.run()
    assert (results.pop("logp") == -math.inf).all()
    assert (results.pop("lse") == -math.inf).all()
    assert all(result.isfinite().all() for result in results.values())


@with_or_without_cap
@pytest.mark.parametrize("shape", [(3, 50), (3, 1), (1, 50), (), (1,), (1, 1, 1)], ids=str)
def test_a_temperature_broadcasts_to_the_tokens(device, shape, softcap, recompute):
    temperature = torch.linspace(0.4, 2, math.prod(shape), device=device).view(shape)
    for call in (head_call(device), head_stats_call(device)):
        call = call.with_tensors(temperature=temperature).with_options(softcap=softcap, recompute=recompute)
        assert_right(call)


def test_a_temperature_of_any_float_dtype_gets_no_gradient(device, dtype):
    call = with_temperatures(head_stats_call(device, rows=(40,)))
    temperature = call.tensors["temperature"].to(dtype).requires_grad_()
    assert_accurate(call.with_tensors(temperature=temperature))
    call.function(**call.leaves() | {"temperature": temperature}).entropy.sum().backward()
    assert temperature.grad is None


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf])
def test_a_bad_temperature_raises_on_the_cpu_or_when_checked(device, value):
    call = with_temperatures(head_stats_call(device))
    call.tensors["temperature"][1, 1] = value
    refusal = pytest.raises(ValueError, match=r"linear_token_stats: temperature must be positive.* for token 51")
    with arcweld.checked(), refusal:
        call.forward()
    if device.type == "cpu":
        with refusal:
            call.forward()


@few_or_many
@pytest.mark.parametrize(
    ("name", "value"), [("temperature", 0.0), ("temperature", math.nan), ("target", 517), ("target", -1)]
)
def test_on_a_gpu_a_bad_token_gives_nan_and_no_gradient(gpu, rows, name, value, recompute):
    call = with_temperatures(head_stats_call(gpu, rows=rows)).with_options(recompute=recompute)
    without = call.map(torch.clone)
    without.tensors["target"].view(-1)[5] = IGNORED
    call.tensors[name].view(-1)[5] = value
    results = call.run()
    for field in STATS:
        assert results[field].view(-1)[5].isnan()
        results[field].view(-1)[5] = 0
    assert_same_bits(results, without.run())


def test_fp16_gradients_of_a_large_mean_do_not_underflow(device, recompute):
    call = head_stats_call(device, torch.float16, vocab=20_000, deviation=1).with_options(recompute=recompute)
    call = replace(call.with_tensors(bias=call.tensors["bias"].float()), differentiable=("bias",))
    tiny = call.with_inputs(**{name: gradient * 2.0**-30 for name, gradient in call.upstreams().items()})
    torch.testing.assert_close(tiny.run()["bias"] * 2.0**30, call.run()["bias"], rtol=1e-3, atol=1e-7)
