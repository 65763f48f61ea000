"""What `grpo_loss` computes."""

import math

import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.loss import grpo_call
from harness.tokens import IGNORED, assert_keeps_fp32_accuracy, with_temperatures

either_path = pytest.mark.parametrize("reduction", ["none", "mean"])


@either_path
def test_options(device, dtype, reduction):
    call = grpo_call(device, dtype, rows=(4, 25), temperature=0.8, logit_scale=0.6, reduction=reduction)
    call = call.with_options(eps_low=0.1, eps_high=0.28, kl_coef=0.3)
    results = call.run()
    assert 0.1 < results["clip_fraction"] < 0.5
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


@either_path
@pytest.mark.parametrize("options", [{"clip": "cispo"}, {"dual_clip": 1.1}], ids=str)
def test_the_other_clips(device, reduction, options):
    call = grpo_call(device, torch.float32, rows=(4, 25), reduction=reduction)
    assert call.with_options(**options).forward().clip_fraction > call.forward().clip_fraction
    assert_accurate(call.with_options(**options))


@either_path
def test_without_weights_or_a_reference(device, reduction):
    call = grpo_call(device, reduction=reduction).with_options(kl_coef=0.0)
    assert call.forward().kl > 0
    del call.tensors["weights"], call.tensors["ref_logp"]
    assert call.forward().kl is None
    assert_accurate(call)


@either_path
def test_a_temperature_for_each_token(device, reduction):
    call = with_temperatures(grpo_call(device, deviation=0.5, reduction=reduction))
    del call.options["temperature"]
    assert_accurate(call)


def test_advantages_and_weights_for_each_sequence(device):
    call = grpo_call(device)
    by_sequence = {name: call.tensors[name][:, :1] for name in ("advantages", "weights")}
    spread = {name: tensor.repeat(1, 11) for name, tensor in by_sequence.items()}
    assert_same_bits(call.with_tensors(**by_sequence).run(), call.with_tensors(**spread).run())


def test_per_token_arguments_of_any_float_dtype(device, dtype):
    call = grpo_call(device)
    names = ("advantages", "old_logp", "ref_logp", "weights")
    narrow = call.with_tensors(**{name: call.tensors[name].to(dtype) for name in names})
    assert_same_bits(narrow.run(), call.with_tensors(**{name: narrow.tensors[name].float() for name in names}).run())


def test_only_the_loss_is_differentiable_and_only_in_the_logits(device):
    call = grpo_call(device)
    leaves = {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in call.tensors.items()}
    result = arcweld.grpo_loss(**leaves, **call.options)
    assert isinstance(result, arcweld.PolicyLoss)
    assert not any(field.requires_grad for field in (result.logp, result.clip_fraction, result.kl))
    result.loss.backward()
    assert [name for name, leaf in leaves.items() if leaf.grad is not None] == ["logits"]


@either_path
def test_is_policy_loss_of_the_log_probs(device, reduction):
    def in_two_steps(logits, target, advantages, old_logp, temperature, logit_scale, **options):
        logp = arcweld.token_stats(logits, target, temperature=temperature, logit_scale=logit_scale).logp
        return arcweld.policy_loss(logp, old_logp, advantages, target != IGNORED, **options)

    call = grpo_call(device, torch.float32, reduction=reduction)
    fused, composed = call.run(), call.run(in_two_steps)
    torch.testing.assert_close(fused, composed)
    assert torch.equal(fused["logp"], composed["logp"])


@either_path
def test_a_ratio_exactly_on_a_bound_passes_gradient(device, reduction):
    call = grpo_call(device, torch.float32, reduction=reduction).with_options(kl_coef=0.0)
    on_policy = call.with_tensors(old_logp=call.forward().logp)
    results = on_policy.with_options(eps_low=0.0, eps_high=0.0).run()
    assert results["clip_fraction"] == 0
    assert results["logits"].any()
    assert_same_bits(results, on_policy.run())


def test_the_clip_removes_a_gradient_on_one_side_only(device):
    logits = torch.zeros(4, 2, device=device, requires_grad=True)
    ratios, advantages = torch.tensor([[2, 2, 0.5, 0.5], [1, -1, 1, -1]], device=device)
    target = torch.zeros(4, dtype=torch.int64, device=device)
    result = arcweld.grpo_loss(logits, target, advantages, (0.5 / ratios).log(), eps_high=0.3, reduction="none")
    result.loss.sum().backward()
    assert result.loss.tolist() == pytest.approx([-1.3, 2, -0.5, 0.8])
    assert logits.grad[:, 0].tolist() == pytest.approx([0, 1, -0.25, 0])
    assert result.clip_fraction == 0.5


@either_path
def test_a_masked_token_whose_ratio_would_overflow_gives_zero(device, reduction):
    call = grpo_call(device, reduction=reduction)
    clean, ignored = call.run(), call.tensors["target"] == IGNORED
    call.tensors["old_logp"][ignored] = -200
    call.tensors["ref_logp"][ignored] = 200
    assert_same_bits(call.run(), clean)


def test_a_banned_target_has_a_ratio_of_zero(device):
    call = grpo_call(device, reduction="none").with_options(kl_coef=0.0)
    del call.tensors["ref_logp"]
    call.tensors["logits"][0, 0, call.tensors["target"][0, 0]] = -math.inf
    assert_accurate(call)
