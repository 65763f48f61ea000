"""Rows in which 1 - p is too small for fp32 to hold p. Plain PyTorch is wrong here, so it sets no bound."""

import math

import pytest
import torch

import arcweld
from harness.calls import relative_error
from harness.confident import HEADS, LEADS, LOSSES, assert_small_values_are_accurate

DTYPES = (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("name", HEADS | LOSSES)
def test_results_and_gradients(device, name):
    for dtype in DTYPES:
        for lead in LEADS:
            call = (HEADS | LOSSES)[name](device, dtype, lead)
            assert_small_values_are_accurate(call, call.run())


@pytest.mark.parametrize("name", HEADS)
def test_kept_logits(gpu, name):
    for lead in LEADS:
        call = HEADS[name](gpu, torch.bfloat16, lead).with_options(recompute=False)
        assert_small_values_are_accurate(call, call.run())


@pytest.mark.parametrize(
    "name",
    [
        "linear_logp",
        "cross_entropy",
        "forward_kl, a confident teacher",
        "reverse_kl, a doubting teacher",
        "jsd, a doubting teacher",
    ],
)
def test_rows_of_many_parts(device, name):
    for dtype in DTYPES:
        call = (HEADS | LOSSES)[name](device, dtype, 30.0, vocab=70001)
        assert_small_values_are_accurate(call, call.run())


def test_a_student_whose_likeliest_tokens_tie_is_not_confident(device):
    call = LOSSES["reverse_kl, a confident teacher"](device, torch.float32, 25.0, vocab=20000)
    call.tensors["logits"][::2, -1] = 25.0
    call.tensors["logits"][1::2, 0] = 25.0
    assert_small_values_are_accurate(call, call.run())


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
def test_a_confident_student_that_is_its_own_teacher_gets_zeros(device, kind):
    call = LOSSES[f"{kind}, a confident teacher"](device, torch.float32, 25.0)
    results = call.with_tensors(teacher=call.tensors["logits"]).run()
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf], ids=["nan", "-nan", "inf"])
def test_a_target_that_is_summed_apart_still_spoils_its_row(device, bad):
    logits, target = torch.tensor([[0.0, bad, 1.0]], device=device), torch.tensor([1], device=device)
    hidden, weight = torch.zeros(1, 8, device=device), torch.zeros(3, 8, device=device)
    for stats in arcweld.token_stats(logits, target), arcweld.linear_token_stats(hidden, weight, target, logits[0]):
        assert torch.cat([stats.logp, stats.lse, stats.entropy]).isnan().all()


def test_the_truth_is_accurate_enough():
    logits = torch.full((1, 1001), math.log(1e-11), dtype=torch.float64)
    logits[0, 500] = 0
    logp = arcweld.reference.token_stats(logits.requires_grad_(), torch.tensor([500])).logp
    logp.backward()
    gradient = torch.full_like(logits, -1e-11)
    gradient[0, 500] = 1e-8
    assert logp.item() == pytest.approx(-math.log1p(1e-8), rel=1e-5, abs=0)
    assert relative_error(logits.grad, gradient / (1 + 1e-8)) < 1e-5
