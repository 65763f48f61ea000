import re

import pytest
import torch

import arcweld
from harness.ops.norm import norm_call

NAMES = ["rms_norm", "add_rms_norm", "layer_norm"]


def assert_refused(name, device, change, error, message):
    call = norm_call(name, device, rows=(4,), width=8)
    change = {key: value.to(device) if torch.is_tensor(value) else value for key, value in change.items()}
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        call.function(**call.tensors | change)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor, but is list"),
        ({"x": torch.ones(4, 8).int()}, TypeError, "x must be bfloat16 or float16 or float32, but is int32"),
        ({"x": torch.ones(4, 8).double()}, TypeError, "x must be bfloat16, float16 or float32"),
        ({"x": torch.tensor(1.0)}, ValueError, "x must have shape [..., width], but has shape []"),
        ({"weight": 1e-6}, TypeError, "weight must be a tensor or None, but is float"),
        ({"weight": torch.ones(7)}, ValueError, "weight must have shape [width] with width = 8 as in x"),
        ({"weight": torch.ones(1, 8)}, ValueError, "weight must have shape [width]"),
        ({"eps": None}, TypeError, "eps must be a number, but is NoneType"),
        ({"eps": -1e-6}, ValueError, "eps must be finite and at least 0, but is -1e-06"),
        ({"eps": torch.nan}, ValueError, "eps must be finite and at least 0, but is nan"),
        ({"zero_centered": 1}, TypeError, "zero_centered must be a bool, but is int"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype must be torch.bfloat16, float16, float32 or None"),
    ],
)
def test_a_bad_argument_is_named(name, device, change, error, message):
    assert_refused(name, device, change, error, message)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("add_rms_norm", {"residual": None}, TypeError, "residual must be a tensor, but is NoneType"),
        ("add_rms_norm", {"residual": torch.ones(8)}, ValueError, "residual must have shape [..., width] with ..."),
        ("add_rms_norm", {"residual": torch.ones(4, 8).double()}, TypeError, "residual must be bfloat16"),
        ("rms_norm", {"gate": 1.0}, TypeError, "gate must be a tensor, but is float"),
        ("rms_norm", {"gate": torch.ones(8)}, ValueError, "gate must have shape [..., width] with ... = [4] as in x"),
        ("layer_norm", {"bias": 1e-5}, TypeError, "bias must be a tensor or None, but is float"),
        ("layer_norm", {"bias": torch.ones(9)}, ValueError, "bias must have shape [width] with width = 8 as in x"),
    ],
)
def test_a_bad_residual_or_bias_is_named(name, device, change, error, message):
    assert_refused(name, device, change, error, message)


def test_a_weight_on_another_device_is_refused(device):
    other = "meta" if device.type == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"rms_norm: weight must be on {device.type}.* but is on {other}"):
        arcweld.rms_norm(torch.ones(2, 8, device=device), torch.ones(8, device=other))


def test_a_second_derivative_is_refused():
    x = torch.ones(2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(arcweld.rms_norm(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()
