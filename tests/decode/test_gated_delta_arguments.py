"""Bad arguments and indices, and how the gated delta rule sits in PyTorch."""

import math
import re

import pytest
import torch

import arcweld
from harness.calls import assert_same_bits
from harness.ops.gated_delta import delta_call, with_indices

zeros = torch.zeros
INT = {"dtype": torch.int32}
BAD_ARGUMENTS = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, but is list"),
    ({"v": None}, TypeError, "v must be a tensor, but is NoneType"),
    ({"state": None}, TypeError, "state must be a tensor, but is NoneType"),
    ({"slots": [0, 1, 2]}, TypeError, "slots must be a tensor or None, but is list"),
    ({"scale": "1"}, TypeError, "scale must be a number or None, but is str"),
    ({"state_layout": None}, TypeError, "state_layout must be a string, but is NoneType"),
    ({"k": zeros(3, 2, 2, 72).double()}, TypeError, "k must be bfloat16, float16 or float32"),
    ({"state": zeros(3, 4, 72, 24, **INT)}, TypeError, "float16 or float32, but is int32"),
    ({"slots": zeros(3)}, TypeError, "slots must be int32 or int64, but is float32"),
    ({"out": zeros(3, 2, 4, 24)}, TypeError, "out must be bfloat16 like v, but is float32"),
    ({"step_states": zeros(3, 1, 4, 72, 24).bfloat16()}, TypeError, "step_states must be float32 like state"),
    ({"state_layout": "KV"}, ValueError, "state_layout must be 'kv' or 'vk', but is 'KV'"),
    ({"state_layout": "vk"}, ValueError, "state must have shape [slots, HV, V, K] with HV = 4"),
    ({"q": zeros(3, 2, 72)}, ValueError, "q must have shape [B, T, H, K], but has shape [3, 2, 72]"),
    ({"k": zeros(3, 2, 2, 41)}, ValueError, "K = 72 as in q, but has shape [3, 2, 2, 41]"),
    ({"a": zeros(6, 4)}, ValueError, "a must have shape [B, T, HV]"),
    ({"A_log": zeros(2)}, ValueError, "A_log must have shape [HV] with HV = 4"),
    ({"out": zeros(3, 1, 4, 24).bfloat16()}, ValueError, "out must have shape [B, T, HV, V]"),
    ({"v": zeros(3, 2, 3, 24)}, ValueError, "HV must be a multiple of q's heads H = 2, but is 3"),
    ({"q": zeros(3, 2, 2, 257), "k": zeros(3, 2, 2, 257)}, ValueError, "K must be at most 256, but is 257"),
    ({"v": zeros(3, 2, 4, 1025)}, ValueError, "V must be at most 1024, but is 1025"),
    ({"state": zeros(2, 4, 72, 24)}, ValueError, "a slot for each of the 3 sequences, but has 2"),
    ({"slots": zeros(2, **INT)}, ValueError, "slots must have shape [3], but has shape [2]"),
    ({"cu_seqlens": zeros(4, **INT)}, ValueError, "B must be 1 with cu_seqlens, but is 3"),
    ({"step_states": zeros(2, 1, 4, 72, 24)}, ValueError, "step_states must have a row for each of the 3 sequences"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"softplus_beta": 0.0}, ValueError, "softplus_beta must be positive and finite, but is 0"),
    ({"softplus_threshold": math.nan}, ValueError, "softplus_threshold must be a number, but is NaN"),
]
BAD_INDICES = [
    ({"slots": [0, 4, 2]}, "slots must be below the pool's size (4) or equal pad_slot (-1), but is 4 for sequence 1"),
    ({"slots": [0, 2**32 + 1, 2]}, "but is 4294967297 for sequence 1"),
    ({"slots": [1, 0, 1]}, "slots must differ between live sequences, but is 1 for sequences 0 and 2"),
    ({"cu_seqlens": [0, 4, 2, 6]}, "cu_seqlens must not fall or leave [0, 6], but is 2 at entry 2"),
    ({"cu_seqlens": [-1, 2, 4, 6]}, "but is -1 at entry 0"),
    ({"cu_seqlens": [0, 2, 4, 7]}, "but is 7 at entry 3"),
]


def packed_call(device, **indices):
    call = delta_call(device, rows=(1,), tokens=6, pool=4)
    return with_indices(call, torch.int64, **{"cu_seqlens": [0, 2, 4, 6], "slots": [0, 1, 2]} | indices)


def assert_refused(call, error, message):
    tensors = {name: value for name, value in call.tensors.items() if isinstance(value, torch.Tensor)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with pytest.raises(error, match=f"^{call.function.__name__}: .*{re.escape(message)}"):
        call.function(**call.options | call.tensors)
    assert_same_bits(tensors, before)


@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
def test_bad_argument(device, change, error, message):
    change = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in change.items()}
    call = delta_call(device).with_tensors(**change)
    assert_refused(call, error, message)
    with arcweld.checked():
        assert_refused(call, error, message)


def test_given_gates_are_refused_by_their_own_names(device):
    call = delta_call(device, name="gated_delta_rule")
    for name in ("log_decay", "beta"):
        assert_refused(call.with_tensors(**{name: call.tensors[name][0]}), ValueError, f"{name} must have shape")


def test_a_written_tensor_with_a_stride_of_0_is_refused(device):
    call = delta_call(device)
    for name, like in {"state": "state", "out": "v"}.items():
        shared = call.tensors[like][:1].clone().expand_as(call.tensors[like])
        assert_refused(call.with_tensors(**{name: shared}), ValueError, f"{name} is written, so it must have no stride")


def test_empty_cu_seqlens_are_refused(device):
    assert_refused(packed_call(device, cu_seqlens=[]), ValueError, "cu_seqlens must have at least one entry")


def test_slots_on_the_host_are_refused(gpu):
    assert_refused(delta_call(gpu).with_tensors(slots=torch.arange(3)), ValueError, "slots must be on cuda:0 like q")


@pytest.mark.parametrize(("indices", "message"), BAD_INDICES, ids=[str(case[0]) for case in BAD_INDICES])
def test_bad_index_raises_when_checked(device, indices, message):
    call = packed_call(device, **indices)
    with arcweld.checked():
        assert_refused(call.with_tensors(out=torch.ones_like(call.tensors["v"])), IndexError, message)


@pytest.mark.parametrize(
    ("indices", "bad_sequences"),
    [
        ({"slots": [0, 4, 2]}, [1]),
        ({"slots": [0, 2**32 + 1, 2]}, [1]),
        ({"cu_seqlens": [0, 2, 4, 7]}, [2]),
        ({"cu_seqlens": [-1, 2, 4, 6]}, [0]),
        ({"cu_seqlens": [0, 2, -(2**40), 6]}, [1, 2]),
        ({"cu_seqlens": [0, 2**32 + 2, 4, 6]}, [0, 1]),
    ],
    ids=str,
)
def test_bad_index_on_a_gpu_gives_nan_and_damages_nothing(gpu, indices, bad_sequences):
    good = packed_call(gpu)
    before, expected = good.tensors["state"], good.run()
    for n in bad_sequences:
        expected["output"][:, 2 * n : 2 * n + 2] = math.nan
        expected["state"][n] = before[n]
    steps = before.new_zeros(3, 1, *before.shape[1:])
    results = packed_call(gpu, **indices).with_tensors(step_states=steps).run()
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
    assert not steps[bad_sequences].any()


def test_parameters_pass_and_writes_bump_versions(device):
    call = delta_call(device)
    state = call.tensors["state"]
    written = {"state": state, "out": torch.empty_like(call.tensors["v"]), "step_states": state[:, None].clone()}
    versions = {name: tensor._version for name, tensor in written.items()}
    output = call.with_tensors(**written, A_log=torch.nn.Parameter(call.tensors["A_log"])).forward()
    assert not output.requires_grad
    assert all(tensor._version > versions[name] for name, tensor in written.items())


def test_runs_in_inference_mode(device):
    expected = delta_call(device).run()
    with torch.inference_mode():
        assert_same_bits(delta_call(device).run(), expected)
