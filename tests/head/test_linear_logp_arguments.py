"""What `linear_logp` refuses, and how it sits in PyTorch."""

import math
import re

import pytest
import torch

import arcweld
from harness.calls import assert_same_bits
from harness.ops.head import head_call

BAD_TENSORS = [
    ("hidden", lambda t: t[0, 0, 0], ValueError, "hidden must have shape [..., H], but has shape []"),
    ("hidden", lambda t: t.double(), TypeError, "hidden must be bfloat16, float16 or float32"),
    ("hidden", lambda t: t.long(), TypeError, "hidden must be bfloat16 or float16 or float32, but is int64"),
    ("hidden", lambda t: t[(None,) * 6], ValueError, "hidden must have at most 8 dimensions, but has 9"),
    ("hidden", lambda t: t.tolist(), TypeError, "hidden must be a tensor, but is list"),
    (
        "weight",
        lambda t: t.T,
        ValueError,
        "weight must have shape [V, H] with H = 72 as in hidden, but has shape [72, ",
    ),
    ("weight", lambda t: t[None], ValueError, "weight must have shape [V, H]"),
    ("weight", lambda t: t.float(), TypeError, "weight must be bfloat16 like hidden, but is float32"),
    ("weight", lambda t: t.to("meta"), ValueError, "weight must be on"),
    ("weight", lambda t: t[:1].expand(2**30 + 1, -1), ValueError, "weight's vocabulary V must be at most 1073741824"),
    ("target", lambda t: t.flatten(), ValueError, "target must have shape [...] with ... = [3, 50] as in hidden, but"),
    ("target", lambda t: t.float(), TypeError, "target must be int32 or int64, but is float32"),
    ("target", lambda t: t.bool(), TypeError, "target must be"),
]
BAD_BIASES = [
    (lambda t: t[1:], ValueError, "bias must have shape [V] with V = 517 as in weight, but has shape [516]"),
    (lambda t: t.int(), TypeError, "bias must be bfloat16 or float16 or float32, but is int32"),
    (lambda t: 0.5, TypeError, "bias must be a tensor or None, but is float"),
]
BAD_OPTIONS = [
    ({"temperature": 0}, ValueError, "temperature must be positive and finite, but is 0"),
    ({"temperature": math.nan}, ValueError, "temperature must be positive and finite, but is nan"),
    ({"temperature": 1e-40}, ValueError, "logit_scale / temperature must be between"),
    ({"temperature": "1"}, TypeError, "temperature must be a number or a tensor, but is str"),
    ({"logit_scale": -1.0}, ValueError, "logit_scale must be positive and finite, but is -1"),
    ({"softcap": math.inf}, ValueError, "softcap must be positive and finite, but is inf"),
    ({"recompute": "auto"}, TypeError, "recompute must be a bool or None, but is str"),
    ({"shard": (0, 517)}, TypeError, "shard must be a VocabShard or None, but is tuple"),
    ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer, but is float"),
]


def refuses(error, message):
    return pytest.raises(error, match=re.escape(f"linear_logp: {message}"))


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_TENSORS + [("bias", *bad) for bad in BAD_BIASES])
def test_a_bad_tensor_is_named(device, name, spoil, error, message):
    call = head_call(device, bias=name == "bias")
    with refuses(error, message):
        call.with_tensors(**{name: spoil(call.tensors[name])}).forward()


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_a_bad_option_is_named(options, error, message):
    with refuses(error, message):
        head_call("cpu").with_options(**options).forward()


@pytest.mark.parametrize("name", ["weight", "target", "bias"])
def test_a_tensor_left_on_the_cpu_is_named(gpu, name):
    call = head_call(gpu)
    with refuses(ValueError, f"{name} must be on cuda:0 like hidden, but is on cpu"):
        call.with_tensors(**{name: call.tensors[name].cpu()}).forward()


@pytest.mark.parametrize("value", [-1, 517, 2**32 + 5])
def test_a_target_out_of_range_raises_on_the_cpu_or_when_checked(device, value):
    call = head_call(device)
    call.tensors["target"][1, 2] = value
    message = f"target must be in [0, 517) or equal ignore_index (-100), but is {value} for token 52"
    with arcweld.checked(), refuses(IndexError, message):
        call.forward()
    if device.type == "cpu":
        with refuses(IndexError, message):
            call.forward()


@pytest.mark.parametrize("value", [-1, 517, 2**32 + 5])
def test_on_a_gpu_a_target_out_of_range_gives_nan_and_no_gradient(gpu, value):
    call = head_call(gpu)
    call.tensors["target"][1, 5] = -100
    with arcweld.checked():
        expected = call.run()
    call.tensors["target"][1, 5] = value
    results = call.run()
    assert results["output"][1, 5].isnan()
    results["output"][1, 5] = 0
    assert_same_bits(results, expected)


def test_compiles_with_options_under_autocast(device):
    torch.compiler.reset()
    call = head_call(device, torch.float32).with_options(temperature=0.7, softcap=20.0)

    def step(**arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return arcweld.linear_logp(**arguments)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for changed in (call, call.with_options(temperature=1.1)):
        assert_same_bits(changed.run(compiled), changed.run(step))


def test_a_second_derivative_raises():
    leaves = head_call("cpu", torch.float32).leaves()
    (gradient,) = torch.autograd.grad(arcweld.linear_logp(**leaves).sum(), leaves["hidden"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


def test_autograd_notices_an_input_changed_after_forward():
    leaves = head_call("cpu").leaves()
    logp = arcweld.linear_logp(**leaves)
    leaves["target"].fill_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logp.sum().backward()


def test_meta_tensors_give_the_shape():
    logp = head_call("cpu").map(lambda tensor: tensor.to("meta")).forward()
    assert (logp.shape, logp.dtype, logp.device.type) == ((3, 50), torch.float32, "meta")
