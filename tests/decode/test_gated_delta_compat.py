"""SGLang's two delta-rule functions."""

from dataclasses import replace

import pytest
import torch

from arcweld.compat import sglang
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.gated_delta import BY_TOKEN, USUAL, delta_call, with_indices


def triton_form(q, k, v, a, b, A_log, dt_bias, state, slots, state_layout, l2norm=True, cu_seqlens=None, scale=None):
    return sglang.fused_sigmoid_gating_delta_rule_update(
        A_log, a, dt_bias, 1.0, 20.0, q, k, v, b, state, slots, scale, l2norm, cu_seqlens, state_layout=state_layout
    )


def cutedsl_form(q, k, v, a, b, A_log, dt_bias, state, slots, state_layout, cu_seqlens=None):
    assert state_layout == "kv"
    return sglang.cutedsl_fused_sigmoid_gating_delta_rule_update(
        A_log, dt_bias, q, k, v, a, b, state, slots, cu_seqlens
    )


def flattened(call):
    tensors = call.tensors
    return call.with_tensors(
        state=tensors["state"].flatten(), a=tensors["a"].flatten(0, 1), b=tensors["b"].flatten(0, 1)
    )


def assert_same_elements(actual, expected):
    assert_same_bits(*({name: x.flatten() for name, x in results.items()} for results in (actual, expected)))


@pytest.mark.unsanitized
@pytest.mark.parametrize("batch", [16, 128])
def test_the_two_agree_on_one_pool(device, batch):
    sizes = USUAL if device.type == "cuda" else {}
    call = delta_call(device, rows=(batch,), tokens=1, pool=batch + 1, **sizes)
    call = with_indices(call, slots=range(batch, 0, -1))
    results = call.run(triton_form)
    assert_accurate(call, results)
    assert_same_bits(call.run(cutedsl_form), results)


@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_a_flat_pool_and_flat_gates(device, layout):
    call = delta_call(device, rows=(1,), tokens=5, pool=4, layout=layout).with_options(l2norm=False, scale=0.2)
    call = with_indices(call, slots=[3, 1], cu_seqlens=[0, 2, 5])
    assert_same_elements(flattened(call).run(triton_form), call.run())


@pytest.mark.parametrize("indices", [{}, {"cu_seqlens": [0, 1, 2, 3]}], ids=str)
def test_cutedsl_takes_packed_tokens(device, indices):
    call = with_indices(delta_call(device, tokens=1), slots=[2, -1, 0])
    packed = {name: tensor.transpose(0, 1) for name, tensor in call.tensors.items() if name in BY_TOKEN}
    results = with_indices(flattened(call.with_tensors(**packed)), **indices).run(cutedsl_form)
    assert results["output"].shape == packed["v"].shape
    assert_same_elements(results, call.run())


def test_cutedsl_refuses_several_tokens_a_sequence():
    call = with_indices(delta_call(torch.device("cpu"), tokens=2), slots=[0, 1, 2])
    with pytest.raises(ValueError, match=r"slots must have shape \[6\], but has shape \[3\]"):
        replace(call, function=cutedsl_form).forward()
