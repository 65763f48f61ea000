"""What `distill_loss` and `z_loss` compute."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.ops.loss import KINDS, cross_entropy_call, distill_call, near_call, z_loss_call
from harness.tokens import assert_keeps_fp32_accuracy

every_kind = pytest.mark.parametrize("kind", KINDS)
every_divergence = pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
every_format = pytest.mark.parametrize("teacher_format", ["logits", "probabilities"])


def loss_and_gradient(device, logits, teacher, **options):
    logits = torch.tensor([logits], device=device, requires_grad=True)
    loss = arcweld.distill_loss(logits, torch.tensor([teacher], device=device), **options)
    loss.backward()
    return [loss.item(), *logits.grad[0].tolist()]


@every_kind
@every_format
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_options(device, dtype, kind, teacher_format, reduction):
    call = distill_call(device, dtype, kind=kind, teacher_format=teacher_format, reduction=reduction, vocab=2500)
    call = call.with_options(temperature=2.0, logit_scale=1.5)
    if teacher_format == "logits":
        call = call.with_options(teacher_temperature=1.25)
    results = call.run()
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


@every_kind
def test_agrees_with_pytorch(device, kind):
    def pytorch(logits, teacher, kind, **_):
        log_p, log_q = logits.log_softmax(-1), teacher.log_softmax(-1)
        if kind == "cross_entropy":
            return functional.cross_entropy(logits, log_q.exp())
        if kind == "jsd":
            log_m = ((log_p.exp() + log_q.exp()) / 2).log()
            return sum(functional.kl_div(log_m, x, reduction="batchmean", log_target=True) for x in (log_p, log_q)) / 2
        sides = (log_p, log_q) if kind == "forward_kl" else (log_q, log_p)
        return functional.kl_div(*sides, reduction="batchmean", log_target=True)

    call = distill_call(device, torch.float32, kind=kind, rows=(40,))
    del call.tensors["mask"]
    assert_accurate(replace(call, reference=pytorch))


@every_format
@pytest.mark.parametrize("teacher_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("vocab", [517, 20_000])
def test_a_teacher_of_another_dtype(device, dtype, vocab, teacher_dtype, teacher_format):
    call = distill_call(device, dtype, teacher_format=teacher_format, rows=(9,), vocab=vocab)
    assert_accurate(call.with_tensors(teacher=call.tensors["teacher"].to(teacher_dtype)))


def test_the_teacher_gets_no_gradient(device):
    leaves = distill_call(device).leaves()
    leaves["teacher"].requires_grad_()
    arcweld.distill_loss(**leaves).backward()
    assert leaves["teacher"].grad is None


@every_kind
def test_probabilities_are_taken_as_given(device, kind):
    call = distill_call(device, torch.float32, kind=kind, teacher_format="probabilities")
    call.tensors["teacher"].mul_(0.6)
    assert_accurate(call)


@pytest.mark.parametrize("kind", ["cross_entropy", "forward_kl"])
def test_a_one_hot_teacher_is_a_label(device, kind):
    labelled = cross_entropy_call(device, torch.float32)
    logits, target = labelled.tensors["logits"], labelled.tensors["target"]
    teacher = functional.one_hot(target.clamp(min=0), 517).float()
    call = distill_call(device, kind=kind, teacher_format="probabilities")
    assert_accurate(labelled, call.with_tensors(logits=logits, teacher=teacher, mask=target >= 0).run())


@every_kind
@pytest.mark.parametrize("low", [-200.0, -math.inf])
def test_a_token_that_both_sides_rule_out_adds_nothing(device, kind, low):
    assert loss_and_gradient(device, [0.0, low], [0.0, low], kind=kind) == [0, 0, 0]
    if low == -math.inf or kind != "reverse_kl":
        assert loss_and_gradient(device, [0.0, low], [1.0, 0.0], kind=kind, teacher_format="probabilities") == [0, 0, 0]


def test_a_token_that_one_side_bans(device):
    even, banning = [0.0, 0.0], [0.0, -math.inf]
    for kind in ("cross_entropy", "forward_kl"):
        assert loss_and_gradient(device, even, banning, kind=kind) == pytest.approx([math.log(2), -0.5, 0.5])
        assert loss_and_gradient(device, banning, even, kind=kind) == pytest.approx([math.inf, 0.5, -0.5])
    assert loss_and_gradient(device, banning, even, kind="reverse_kl") == pytest.approx([math.log(2), 0, 0], abs=1e-6)
    loss, *gradient = loss_and_gradient(device, even, banning, kind="reverse_kl")
    assert loss == math.inf
    assert not any(map(math.isnan, gradient))


@every_divergence
@pytest.mark.parametrize("shift", [0.0, 2.0**12])
def test_a_student_that_matches_its_teacher_has_no_loss(device, kind, shift):
    call = distill_call(device, torch.float32, kind=kind, reduction="none", vocab=5000)
    logits = call.tensors["logits"].mul_(64).round_().div_(64)
    results = call.with_tensors(teacher=logits + shift).run()
    assert results["output"].abs().max() < 1e-5
    assert results["logits"].abs().max() < 1e-5


@every_divergence
@pytest.mark.parametrize("vocab", [517, 40_000])
def test_a_student_that_is_its_teacher_gets_exact_zeros(device, dtype, kind, vocab):
    call = distill_call(device, dtype, kind=kind, reduction="none", rows=(9,), vocab=vocab).with_options(beta=0.3)
    call = call.with_tensors(teacher=call.tensors["logits"].float()).with_options(
        temperature=0.7, teacher_temperature=0.7
    )
    assert not any(result.any() for result in call.run().values())


def assert_each_row_is_within_one_percent(call):
    torch.testing.assert_close(call.forward().double(), call.truth()["output"], rtol=1e-2, atol=0)


@every_divergence
@pytest.mark.parametrize("distance", [1e-1, 1e-2, 1e-3])
@pytest.mark.parametrize(("vocab", "deviation"), [(517, 3.0), (5000, 0.1), (70_001, 3.0), (5000, 6.0)])
def test_a_small_divergence_keeps_its_digits(device, kind, distance, vocab, deviation):
    sizes = {"rows": (12,), "vocab": vocab, "deviation": deviation}
    call = near_call(device, torch.float32, kind=kind, reduction="none", distance=distance, **sizes)
    assert_accurate(call)
    assert_each_row_is_within_one_percent(call)


@every_divergence
def test_a_small_divergence_among_banned_tokens_or_beside_a_certain_one(device, kind):
    call = near_call(device, torch.float32, kind=kind, reduction="none", rows=(12,), vocab=20_000, deviation=1.0)
    for side in (call.tensors["logits"], call.tensors["teacher"]):
        side[:8, :15_000] = side[:8, ::3] = -math.inf
        side[4:, 19_000] += 24
    assert_each_row_is_within_one_percent(call)


@every_divergence
def test_one_far_token_among_near_ones_counts(device, kind):
    call = near_call(device, torch.float32, kind=kind, reduction="none", rows=(4,), vocab=5000, deviation=1.0)
    logits, teacher = call.tensors["logits"], call.tensors["teacher"]
    logits[:, 77], teacher[:, 77] = torch.tensor([[1.0, -200.0, 0.0, 0.0], [-200.0, 1.0, 2.0, 0.0]], device=device)
    assert_each_row_is_within_one_percent(call)


@every_divergence
def test_a_divergence_is_never_negative(device, kind):
    call = near_call(device, torch.float32, kind=kind, reduction="none", rows=(500,), distance=1e-6)
    call.tensors["logits"][::2, 0], call.tensors["teacher"][::2, 0] = -30, -31
    assert call.forward().min() >= 0


@every_format
@pytest.mark.parametrize("beta", [1e-6, 0.1, 0.9, 1 - 1e-6])
def test_a_jsd_keeps_its_digits_at_any_beta(device, teacher_format, beta):
    call = distill_call(device, torch.float32, kind="jsd", teacher_format=teacher_format, reduction="none")
    call = call.with_options(beta=beta)
    results, truth = call.run(), call.truth()
    assert all(relative_error(results[name], truth[name]) < 1e-5 for name in truth)


@every_format
@pytest.mark.parametrize("beta", [0.07, 0.5, 0.9])
@pytest.mark.parametrize("vocab", [2048, 40_003])
def test_a_jsd_keeps_its_digits_where_far_columns_meet_others(device, teacher_format, beta, vocab):
    call = near_call(device, torch.float32, kind="jsd", reduction="none", rows=(14,), vocab=vocab, deviation=1.0)
    logits, teacher = call.tensors["logits"], call.tensors["teacher"]
    del call.tensors["mask"]
    late = vocab - 300
    for row, distance in enumerate([0.1, 0.2, 0.3, 0.4, 0.6] + [1.0] * 7):
        teacher[row] += distance * logits[row].flip(0)
    logits[6, late] = teacher[7, late] = logits[8, late] = teacher[8, late] = -math.inf
    logits[9, late] = teacher[10, late] = -200  # A ratio of the two sides overflows.
    logits[11, late] = 18  # A confident student.
    teacher[12, : vocab // 2], teacher[13, vocab // 2 :] = logits[12, : vocab // 2].flip(0), 0.5
    if teacher_format == "probabilities":
        call = call.with_tensors(teacher=teacher.softmax(-1))
    call = call.with_options(beta=beta, teacher_format=teacher_format)
    results, truth = call.run(), call.truth()
    torch.testing.assert_close(results["output"].double(), truth["output"], rtol=1e-4, atol=0)
    assert max(map(relative_error, results["logits"], truth["logits"])) < 5e-5


def test_a_jsd_is_finite_whatever_either_side_bans(device):
    call = distill_call(device, torch.float32, kind="jsd", reduction="none").with_options(beta=0.2)
    call.tensors["logits"][..., :200] = call.tensors["teacher"][..., 100:300] = -math.inf
    call.tensors["logits"][0, 0] = call.tensors["teacher"][0, 1] = -math.inf
    assert_accurate(call)
    apart = loss_and_gradient(device, [0.0, -math.inf], [-math.inf, 0.0], kind="jsd")
    assert apart == pytest.approx([math.log(2), 0, 0], abs=1e-5)


@every_kind
def test_nan_in_the_teacher_shows(device, kind):
    for teacher in ([math.nan, 0.0], [0.0, math.nan]):
        assert all(map(math.isnan, loss_and_gradient(device, [20.0, 0.0], teacher, kind=kind)))


@pytest.mark.parametrize("mask_dtype", [torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32], ids=str)
def test_a_mask_of_any_dtype_selects_and_does_not_weigh(device, mask_dtype):
    for call in (distill_call(device), z_loss_call(device)):
        mask = call.tensors["mask"].to(mask_dtype) * (0.5 if mask_dtype.is_floating_point else 2)
        assert_same_bits(call.with_tensors(mask=mask).run(), call.run())


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_z_loss_with_a_scale_and_no_mask(device, dtype, reduction):
    call = z_loss_call(device, dtype, reduction=reduction).with_options(logit_scale=0.4)
    del call.tensors["mask"]
    assert_accurate(call)


@pytest.mark.parametrize("library", [arcweld, arcweld.reference])
def test_a_temperature_needs_the_teachers_too(device, library):
    logits = distill_call(device).tensors["logits"]
    with pytest.raises(ValueError, match="distill_loss: teacher_temperature must be given when temperature isn't 1"):
        library.distill_loss(logits, logits, temperature=2)
    assert library.distill_loss(logits, logits, temperature=2, teacher_temperature=2).abs() < 1e-6
