import re

import pytest
import torch

from harness.ops.linear_attention import conv_call, rule_call

BOUNDS = torch.tensor([0, 9])


def assert_refused(name, call, change, error, message):
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        call.function(**call.tensors | call.options | change)


@pytest.mark.parametrize("name", ["gdn_chunked", "chunked_delta_rule"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, but is NoneType"),
        ({"q": torch.ones(9, 2, 12)}, ValueError, "q must have shape [B, T, H, K], but has shape [9, 2, 12]"),
        ({"k": torch.ones(1, 9, 2, 8)}, ValueError, "k must have shape [B, T, H, K] with B = 1 and T = 9 and H = 2"),
        ({"k": torch.ones(1, 9, 2, 12, device="meta")}, ValueError, "k must be on cpu like q, but is on meta"),
        ({"v": torch.ones(1, 9, 4, 8).double()}, TypeError, "v must be bfloat16 or float16 or float32, but is float64"),
        (
            dict.fromkeys("qk", torch.ones(1, 9, 3, 12)),
            ValueError,
            "v's heads HV must be a multiple of q's heads H = 3",
        ),
        (
            {"initial_state": torch.ones(2, 4, 12, 8)},
            ValueError,
            "initial_state must have shape [N, HV, K, V] with N = 1",
        ),
        ({"state_layout": "vk"}, ValueError, "initial_state must have shape [N, HV, V, K]"),
        ({"state_layout": "kk"}, ValueError, "state_layout must be 'kv' or 'vk' when a state goes in or out"),
        ({"state_layout": None, "return_state": False}, ValueError, "state_layout must be 'kv' or 'vk'"),
        ({"state_layout": None, "initial_state": None}, ValueError, "state_layout must be 'kv' or 'vk'"),
        ({"return_state": 1}, TypeError, "return_state must be a bool, but is int"),
        ({"l2norm": None}, TypeError, "l2norm must be a bool, but is NoneType"),
        ({"scale": torch.nan}, ValueError, "scale must be finite in float32, but is nan"),
        ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens must be a tensor or None, but is list"),
        ({"cu_seqlens": BOUNDS.float()}, TypeError, "cu_seqlens must be int32 or int64, but is float32"),
        ({"cu_seqlens": BOUNDS[None]}, ValueError, "cu_seqlens must have shape [N + 1], but has shape [1, 2]"),
        ({"cu_seqlens": BOUNDS[:0]}, ValueError, "cu_seqlens must have at least one entry, but has none"),
    ],
)
def test_a_bad_argument_of_the_rule_is_named(name, change, error, message):
    assert_refused(name, rule_call("cpu", name=name, rows=(1, 9)), change, error, message)


@pytest.mark.parametrize("gate", ["a", "b", "A_log", "dt_bias"])
def test_a_gate_of_the_wrong_shape_is_named(gate):
    call = rule_call("cpu")
    assert_refused("gdn_chunked", call, {gate: call.tensors[gate][..., :2]}, ValueError, f"{gate} must have shape")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.tensor(1.0)}, ValueError, "x must have shape [B, T, C], but has shape []"),
        ({"x": torch.ones(1, 9, 24).int()}, TypeError, "x must be bfloat16 or float16 or float32, but is int32"),
        ({"weight": torch.ones(24, 1, 4)}, ValueError, "weight must have shape [C, W] with C = 24 as in x"),
        ({"weight": torch.ones(24, 1)}, ValueError, "weight's width W must be from 2 to 4, but is 1"),
        ({"weight": torch.ones(24, 5)}, ValueError, "weight's width W must be from 2 to 4, but is 5"),
        ({"bias": torch.ones(4)}, ValueError, "bias must have shape [C] with C = 24 as in x"),
        ({"activation": "relu"}, ValueError, "activation must be"),
        ({"initial_state": torch.ones(1, 24, 3)}, ValueError, "initial_state must have shape [1, 3, C] with C = 24"),
        ({"return_state": None}, TypeError, "return_state must be a bool, but is NoneType"),
        ({"cu_seqlens": BOUNDS.float()}, TypeError, "cu_seqlens must be int32 or int64, but is float32"),
        ({"cu_seqlens": BOUNDS[:0]}, ValueError, "cu_seqlens must have at least one entry, but has none"),
    ],
)
def test_a_bad_argument_of_the_convolution_is_named(change, error, message):
    assert_refused("causal_conv1d", conv_call("cpu", rows=(1, 9)), change, error, message)


@pytest.mark.parametrize("make", [rule_call, conv_call])
def test_bounds_need_a_batch_of_one(make):
    with pytest.raises(ValueError, match="batch size B must be 1 with cu_seqlens, but is 2"):
        make("cpu").with_tensors(cu_seqlens=BOUNDS).forward()
