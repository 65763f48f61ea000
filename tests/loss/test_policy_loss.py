"""`policy_loss`: its values, its clip, its masks and its reductions."""

import math

import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits, run_on_threads
from harness.ops.policy import halves, policy_call

LEVELS = ("token", "sequence")
REDUCTIONS = ("none", "sum", "mean")


def loss_and_gradient(device, logp, old_logp, advantages, *, mask=None, **options):
    """Runs the op on lists."""

    def tensor(values):
        return torch.tensor(values, dtype=torch.float32, device=device) if isinstance(values, list) else values

    logp = tensor(logp).requires_grad_()
    options = {name: tensor(value) for name, value in options.items()}
    result = arcweld.policy_loss(logp, tensor(old_logp), tensor(advantages), tensor(mask), **options)
    result.loss.sum().backward()
    return result, logp.grad


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_optional_tensor_at_each_level_and_reduction(device, level, reduction):
    call = policy_call(device, torch.float32, level=level, reduction=reduction)
    assert 0 < call.forward()["clip_fraction"] < 0.5
    assert_accurate(call)
    assert_accurate(call.with_options(kl_coef=0.0))
    assert_accurate(call.with_tensors(advantages=call.tensors["ref_logp"] + 1, weights=call.tensors["weights"][:1]))
    for name in ("mask", "weights", "ref_logp"):
        del call.tensors[name]
        assert_accurate(call.with_options(kl_coef=0.1 * ("ref_logp" in call.tensors)))
    assert call.with_options(kl_coef=0.0).forward()["kl"] is None


def test_the_clip_removes_only_the_gradient_that_would_move_further_out(device):
    log_ratios = [math.log(ratio) for ratio in (2.0, 2.0, 0.5, 0.5, 1.25, 2.0)]
    advantages = [1.0, -1.0, 1.0, -1.0, 1.0, 0.0]
    result, gradient = loss_and_gradient(device, log_ratios, [0.0] * 6, advantages, eps_high=0.3, reduction="none")
    assert result.loss.tolist() == pytest.approx([-1.3, 2.0, -0.5, 0.8, -1.25, 0.0])
    assert gradient.tolist() == pytest.approx([0.0, 2.0, -0.5, 0.0, -1.25, 0.0])
    assert result.clip_fraction.item() == pytest.approx(2 / 6)


@pytest.mark.parametrize("level", LEVELS)
def test_a_ratio_exactly_on_a_bound_passes_gradient(device, level):
    logp, advantages = [[-1.0], [-2.0]], [[3.0], [-5.0]]
    result, gradient = loss_and_gradient(
        device, logp, logp, advantages, level=level, eps_low=0, eps_high=0, reduction="sum"
    )
    assert gradient.tolist() == [[-3.0], [5.0]]
    assert result.clip_fraction == 0


def test_the_dual_clip_bounds_the_loss_of_a_negative_advantage(device):
    log_ratios, advantages = [math.log(4), math.log(2), math.log(4), 200.0], [-2.0, -2.0, 1.0, -1.0]
    result, gradient = loss_and_gradient(device, log_ratios, [0.0] * 4, advantages, dual_clip=3, reduction="none")
    assert result.loss.tolist() == pytest.approx([6.0, 4.0, -1.2, 3.0])
    assert gradient.tolist() == pytest.approx([0.0, 4.0, 0.0, 0.0])
    assert result.clip_fraction.item() == 0.75


def test_cispo_clips_the_ratio_and_keeps_every_gradient(device):
    logp, old_logp = [-1.0, -2.0, -3.0, -1.0, -math.inf], [-200.0, -1.0, -3.0, -2.0, -1.0]
    advantages = [1.0, 1.0, -2.0, -1.0, 0.0]
    result, gradient = loss_and_gradient(device, logp, old_logp, advantages, clip="cispo", reduction="none")
    assert result.loss.tolist() == pytest.approx([1.2, 1.6, -6.0, -1.2, 0.0])
    assert gradient.tolist() == pytest.approx([-1.2, -0.8, 2.0, 1.2, 0.0])
    assert result.clip_fraction.item() == pytest.approx(0.8)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("options", [{"clip": "cispo"}, {"dual_clip": 1.1}], ids=str)
def test_the_other_clips_at_each_level(device, level, options):
    for reduction in REDUCTIONS:
        assert_accurate(policy_call(device, torch.float32, level=level, reduction=reduction, **options))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_packed_sequences_have_the_bits_of_padded_ones(device, index_dtype):
    lengths = torch.tensor([700, 0, 1, 0, 513, 30, 0], device=device)
    padded = policy_call(device, rows=(len(lengths),), length=700, level="sequence", reduction="none")
    kept = torch.arange(700, device=device) < lengths[:, None]
    padded.tensors["mask"] &= kept
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(index_dtype)
    results = padded.map(lambda tensor: tensor.expand_as(kept)[kept][None]).with_tensors(cu_seqlens=offsets).run()
    expected = padded.run()
    assert all(torch.equal(results[name][0], expected[name][kept]) for name in ("loss", "masked_logp", "logp"))


def test_masked_tokens_need_no_sequence(device):
    call = policy_call(device, torch.float32, level="sequence")
    call.tensors["mask"][0, 0] = call.tensors["mask"][-1, -1] = False
    offsets = halves(call.tensors["logp"])
    assert_same_bits(call.with_tensors(cu_seqlens=offsets[2:-2]).run(), call.with_tensors(cu_seqlens=offsets).run())


def test_a_clipped_ratio_may_overflow(device):
    result, gradient = loss_and_gradient(device, [0.0, 0.0], [-200.0, -200.0], [1.0, 0.0], reduction="none")
    assert result.loss.tolist() == pytest.approx([-1.2, 0.0])
    assert not gradient.any()


def test_a_sequence_shares_the_ratio_of_its_unmasked_tokens(device):
    result, gradient = loss_and_gradient(
        device, [[0.3, -0.1, 9.0]], [[0.0] * 3], [[2.0, 4.0, 1.0]], mask=[[1, 1, 0]], level="sequence", reduction="none"
    )
    ratio = math.exp(0.1)
    assert result.loss[0].tolist() == pytest.approx([-2 * ratio, -4 * ratio, 0])
    assert gradient[0].tolist() == pytest.approx([-3 * ratio, -3 * ratio, 0])


def test_a_banned_target_has_an_infinite_divergence_that_needs_a_coefficient_to_count(device):
    result, gradient = loss_and_gradient(device, [-math.inf], [-1.0], [1.0], ref_logp=[-1.0])
    assert (result.kl, result.loss, gradient) == (math.inf, 0, 0)


def test_a_small_divergence_keeps_its_digits(device):
    result, _ = loss_and_gradient(device, [0.0], [0.0], [0.0], ref_logp=[1e-3])
    assert result.kl.item() == pytest.approx(math.expm1(1e-3) - 1e-3, rel=1e-3)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("junk", [-200.0, math.nan, math.inf])
def test_a_masked_token_gives_nothing_whatever_it_holds(device, level, reduction, junk):
    call = policy_call(device, torch.float32, level=level, reduction=reduction)
    call.tensors["mask"][0, 0] = False
    masked, expected = ~call.tensors["mask"], call.run()
    for name, tensor in call.inputs().items():
        if tensor.is_floating_point() and tensor.ndim:
            results = call.with_inputs(**{name: torch.where(masked, junk, tensor)}).run()
            assert_same_bits(results, expected)
    assert not any(result[masked].any() for result in expected.values() if result.ndim)


@pytest.mark.parametrize("level", LEVELS)
def test_a_fully_masked_batch_gives_a_differentiable_zero(device, level):
    call = policy_call(device, level=level)
    call.tensors["mask"].zero_()
    for divisor in (None, 3, torch.zeros((), device=device)):
        assert not any(result.any() for result in call.with_options(divisor=divisor).run().values())


def test_a_mask_may_have_any_dtype(device):
    call = policy_call(device)
    mask, expected = call.tensors["mask"], call.run()
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        highest_bit = torch.iinfo(dtype).min or 128
        assert_same_bits(call.with_tensors(mask=mask.to(dtype) * highest_bit).run(), expected)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        # A masked token has -0.
        assert_same_bits(call.with_tensors(mask=mask.to(dtype) * -0.5).run(), expected)


@pytest.mark.parametrize("divisor_dtype", [None, torch.int32, torch.int64, torch.bfloat16, torch.float64])
def test_micro_batches_share_a_divisor(device, divisor_dtype):
    divisor = 4 if divisor_dtype is None else torch.tensor([4], dtype=divisor_dtype, device=device)
    for tokens in (1, 3):
        result, gradient = loss_and_gradient(device, [0.0] * tokens, [0.0] * tokens, [-1.0], divisor=divisor)
        assert result.loss == tokens / 4
        assert gradient.tolist() == [0.25] * tokens


def test_a_sum_over_millions_of_tokens_loses_nothing(device):
    tokens = 2**21 + 3
    logp = torch.zeros(tokens, device=device)
    advantages = torch.full_like(logp, -1.0)
    advantages[0], advantages[-1] = -(2.0**40), 2.0**40
    mask = torch.ones_like(logp, dtype=torch.bool)
    result, gradient = loss_and_gradient(device, logp, logp.detach(), advantages, mask=mask)
    assert result.loss.item() == pytest.approx((tokens - 2) / tokens, rel=2e-7)
    assert gradient[1].item() == pytest.approx(1 / tokens, rel=2e-7)


@pytest.mark.parametrize("level", LEVELS)
def test_more_sequences_than_blocks(device, level):
    assert_accurate(policy_call(device, torch.float32, rows=(70_001,), length=2, level=level))


def test_a_sequence_has_the_same_bits_alone(device):
    call = policy_call(device, rows=(40,), length=700, level="sequence", reduction="none")
    together, alone = call.run(), call.map(lambda tensor: tensor[17:18]).run()
    assert all(torch.equal(together[name][17:18], alone[name]) for name in ("loss", "masked_logp", "logp"))


def test_the_bits_do_not_depend_on_the_number_of_threads():
    call = policy_call("cpu", rows=(100,), length=700, level="sequence")
    assert_same_bits(run_on_threads(call, 3), run_on_threads(call, 1))
