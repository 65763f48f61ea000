"""What the ops on logits refuse, and how they sit in PyTorch."""

import math

import pytest
import torch

import arcweld
from harness.calls import assert_same_bits, outputs_by_name
from harness.ops.head import head_call, head_stats_call
from harness.ops.loss import cross_entropy_call, distill_call, grpo_call, stats_call, weighted_call, z_loss_call
from harness.tokens import IGNORED, with_temperatures

MAKERS = [stats_call, cross_entropy_call, distill_call, z_loss_call, grpo_call]
WITH_TARGETS = [stats_call, cross_entropy_call, grpo_call]


def jsd_call(device):
    return distill_call(device, kind="jsd")


BAD_TENSORS = [
    (MAKERS, "logits", lambda t: t[0, 0, 0], ValueError),
    (MAKERS, "logits", lambda t: t.double(), TypeError),
    (MAKERS, "logits", lambda t: t.long(), TypeError),
    (MAKERS, "logits", lambda t: t.tolist(), TypeError),
    (WITH_TARGETS, "target", lambda t: t[:, 1:], ValueError),
    (WITH_TARGETS, "target", lambda t: t.float(), TypeError),
    (WITH_TARGETS, "target", lambda t: None, TypeError),
    (WITH_TARGETS, "target", lambda t: t.to("meta"), ValueError),
    ([weighted_call], "class_weight", lambda t: t[1:], ValueError),
    ([weighted_call], "class_weight", lambda t: t.long(), TypeError),
    ([weighted_call], "class_weight", lambda t: t.tolist(), TypeError),
    ([distill_call], "teacher", lambda t: t[..., 1:], ValueError),
    ([distill_call], "teacher", lambda t: t[1:], ValueError),
    ([distill_call], "teacher", lambda t: t.long(), TypeError),
    ([distill_call, z_loss_call], "mask", lambda t: t[:, 1:], ValueError),
    ([distill_call, z_loss_call], "mask", lambda t: True, TypeError),
    ([grpo_call], "advantages", lambda t: t[:, 0], ValueError),
    ([grpo_call], "advantages", lambda t: t[0], ValueError),
    ([grpo_call], "advantages", lambda t: 1.0, TypeError),
    ([grpo_call], "weights", lambda t: t[:, :2], ValueError),
    ([grpo_call], "old_logp", lambda t: t[:, 1:], ValueError),
    ([grpo_call], "ref_logp", lambda t: t[1:], ValueError),
    ([grpo_call], "ref_logp", lambda t: None, ValueError),
]
BAD_OPTIONS = [
    (MAKERS, "logit_scale", 0.0, ValueError),
    (MAKERS, "logit_scale", "1", TypeError),
    (MAKERS, "shard", 0, TypeError),
    (WITH_TARGETS, "ignore_index", 1.5, TypeError),
    ([stats_call, distill_call, grpo_call], "temperature", -1.0, ValueError),
    ([stats_call, distill_call, grpo_call], "temperature", math.nan, ValueError),
    ([stats_call, grpo_call], "temperature", torch.ones(3), ValueError),
    ([stats_call, grpo_call], "temperature", torch.ones(3, 11, dtype=torch.int64), TypeError),
    ([stats_call, cross_entropy_call], "softcap", math.inf, ValueError),
    ([stats_call], "entropy", "yes", TypeError),
    ([cross_entropy_call], "label_smoothing", 1.5, ValueError),
    ([cross_entropy_call], "label_smoothing", math.nan, ValueError),
    ([cross_entropy_call], "z_loss", -1.0, ValueError),
    ([distill_call], "kind", "hellinger", ValueError),
    *(([jsd_call], "beta", beta, ValueError) for beta in (0.0, 1.0, math.nan)),
    ([distill_call], "teacher_format", "labels", ValueError),
    ([distill_call], "teacher_temperature", 0.0, ValueError),
    ([grpo_call], "eps_low", -0.1, ValueError),
    ([grpo_call], "eps_high", math.nan, ValueError),
    ([grpo_call], "clip", "none", ValueError),
    ([grpo_call], "dual_clip", 1.0, ValueError),
    ([grpo_call], "kl_coef", math.inf, ValueError),
]


def for_each_op(cases):
    return [pytest.param(make, *case, id=f"{make.__name__}-{case[0]}") for makers, *case in cases for make in makers]


def refuses(call, error, argument):
    return pytest.raises(error, match=rf"^{call.function.__name__}: .*\b{argument}\b")


@pytest.mark.parametrize(("make", "name", "spoil", "error"), for_each_op(BAD_TENSORS))
def test_a_bad_tensor_is_named(make, name, spoil, error):
    call = make("cpu")
    with refuses(call, error, name):
        call.with_tensors(**{name: spoil(call.tensors[name])}).forward()


@pytest.mark.parametrize(("make", "name", "value", "error"), for_each_op(BAD_OPTIONS))
def test_a_bad_option_is_named(make, name, value, error):
    call = make("cpu")
    with refuses(call, error, name):
        call.with_options(**{name: value}).forward()


@pytest.mark.parametrize("make", MAKERS)
def test_a_tensor_left_on_the_cpu_is_named(gpu, make):
    call = make(gpu)
    for name in call.tensors.keys() - {"logits"}:
        with refuses(call, ValueError, name):
            call.with_tensors(**{name: call.tensors[name].cpu()}).forward()


BAD_TOKENS = [
    *((make, "target", value, IndexError) for make in WITH_TARGETS for value in (-1, 517, 2**32 + 5)),
    *((stats_call, "temperature", value, ValueError) for value in (0.0, -1.0, math.nan, math.inf)),
]


def with_bad_token(call, name, value):
    call = with_temperatures(call) if name == "temperature" else call.map(torch.clone)
    call.tensors[name][1, 2] = value
    return call


@pytest.mark.parametrize(("make", "name", "value", "error"), BAD_TOKENS)
def test_a_bad_token_raises_on_the_cpu_or_when_checked(device, make, name, value, error):
    call = with_bad_token(make(device), name, value)
    with arcweld.checked(), refuses(call, error, f"{name} must .* token 13"):
        call.forward()
    if device.type == "cpu":
        with refuses(call, error, f"{name} must .* token 13"):
            call.forward()


@pytest.mark.parametrize(("make", "name", "value"), [case[:3] for case in BAD_TOKENS])
def test_on_a_gpu_a_bad_token_gives_nan_and_no_gradient(gpu, make, name, value):
    for reduced in [{}] if make is stats_call else [{"reduction": "none"}, {"reduction": "sum"}]:
        call = with_bad_token(make(gpu, **reduced), name, value)
        results, expected = call.run(), with_bad_token(call, "target", IGNORED).run()
        assert torch.equal(results["logits"], expected["logits"])
        for field in outputs_by_name(call.upstream):
            if results[field].ndim:
                expected[field][1, 2] = math.nan
                torch.testing.assert_close(results[field], expected[field], rtol=0, atol=0, equal_nan=True)
            else:
                assert results[field].isnan()


@pytest.mark.parametrize("make", MAKERS)
def test_a_second_derivative_raises(make):
    call = make("cpu", torch.float32)
    leaves = call.leaves()
    gradient = call.differentiate(call.function(**leaves, **call.options), leaves, create_graph=True)["logits"]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("make", MAKERS)
def test_autograd_notices_logits_changed_after_forward(make):
    call = make("cpu")
    leaves = call.leaves()
    output = call.function(**leaves, **call.options)
    call.tensors["logits"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        call.differentiate(output, leaves)


@pytest.mark.parametrize("make", MAKERS)
def test_inference_mode_and_meta_tensors(make):
    call = make("cpu")
    expected = outputs_by_name(call.forward())
    with torch.inference_mode():
        assert_same_bits(outputs_by_name(call.map(torch.clone).forward()), expected)
    for name, result in outputs_by_name(call.map(lambda tensor: tensor.to("meta")).forward()).items():
        assert (result.shape, result.dtype, result.is_meta) == (expected[name].shape, expected[name].dtype, True)


@pytest.mark.parametrize("make", [head_call, head_stats_call, stats_call, grpo_call])
def test_a_temperature_for_each_sequence_is_never_applied_along_it(make):
    call = make("cpu", rows=(4, 4)).with_options(temperature=torch.ones(4))
    for function in (call.function, call.reference):
        with pytest.raises(ValueError, match=r"temperature must have the rank of the tokens' shape \[4, 4\]"):
            call.run(function)
