"""SGLang's two delta-rule functions."""

import inspect
import re
from dataclasses import replace

import pytest
import torch

from arcweld.compat import sglang
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.gated_delta import BY_TOKEN, USUAL, delta_call, with_indices

# What follows `cu_seqlens` in SGLang 1.0.1, in order and with its defaults.
OPTIONS = {
    "is_kda": False,
    "lower_bound": None,
    "disable_state_update": False,
    **dict.fromkeys(["intermediate_states_buffer", "intermediate_state_indices", "cache_steps"]),
    "retrieve_parent_token": None,
    "cache_ring": False,
    **dict.fromkeys(["replayssm_rawv", "replayssm_rawk", "replayssm_g", "replayssm_beta", "ring_indices"]),
    "match_cutedsl_decode": False,
    "round_beta_to_input_dtype": False,
    **dict.fromkeys(["u_states_buffer", "k_states_buffer", "g_states_buffer"]),
}
SOME_TENSOR = torch.zeros(1)
LACKING = {
    "is_kda": True,
    "lower_bound": 0.0,
    "retrieve_parent_token": SOME_TENSOR,
    "cache_ring": True,
    "match_cutedsl_decode": True,
    "round_beta_to_input_dtype": True,
    "u_states_buffer": SOME_TENSOR,
}


def triton_form(q, k, v, a, b, A_log, dt_bias, state, slots, l2norm=True, cu_seqlens=None, scale=None, **options):
    return sglang.fused_sigmoid_gating_delta_rule_update(
        A_log, a, dt_bias, 1.0, 20.0, q, k, v, b, state, slots, scale, l2norm, cu_seqlens, **options
    )


def cutedsl_form(q, k, v, a, b, A_log, dt_bias, state, slots, cu_seqlens=None, **options):
    return sglang.cutedsl_fused_sigmoid_gating_delta_rule_update(
        A_log, dt_bias, q, k, v, a, b, state, slots, cu_seqlens, **options
    )


def usual_call(device, **sizes):
    return with_indices(delta_call(device, layout="vk", pool=4, **sizes), slots=[3, 0, 1])


def packed(call):
    return call.with_tensors(**{name: x.flatten(0, 1)[None] for name, x in call.tensors.items() if name in BY_TOKEN})


def flattened(call):
    tensors = call.tensors
    return call.with_tensors(
        state=tensors["state"].flatten(), a=tensors["a"].flatten(0, 1), b=tensors["b"].flatten(0, 1)
    )


def assert_same_elements(actual, expected):
    assert_same_bits(*({name: x.flatten() for name, x in results.items()} for results in (actual, expected)))


@pytest.mark.unsanitized
@pytest.mark.parametrize("layout", ["kv", "vk"])
@pytest.mark.parametrize("batch", [16, 128])
def test_the_two_agree_on_one_square_pool(device, batch, layout):
    sizes = USUAL if device.type == "cuda" else {"key_size": 24, "value_size": 24}
    call = delta_call(device, rows=(batch,), tokens=1, pool=batch + 1, layout=layout, **sizes)
    call = with_indices(call, slots=range(batch, 0, -1))
    results = call.run(triton_form)
    assert_accurate(call, results)
    assert_same_bits(call.run(cutedsl_form), results)


@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_a_flat_pool_and_flat_gates(device, layout):
    call = delta_call(device, rows=(1,), tokens=5, pool=4, layout=layout).with_options(l2norm=False, scale=0.2)
    call = with_indices(call, slots=[3, 1], cu_seqlens=[0, 2, 5])
    assert_same_elements(flattened(call).run(triton_form), call.run())


@pytest.mark.parametrize("form", [triton_form, cutedsl_form])
def test_the_layout_has_no_default(form):
    with pytest.raises(TypeError, match="state_layout"):
        form(**usual_call("cpu", tokens=1).tensors)


@pytest.mark.parametrize("indices", [{}, {"cu_seqlens": [0, 1, 2, 3]}], ids=str)
def test_cutedsl_takes_packed_tokens(device, indices):
    call = with_indices(delta_call(device, tokens=1, layout="vk"), slots=[2, -1, 0])
    results = with_indices(flattened(packed(call)), **indices).run(cutedsl_form)
    assert results["output"].shape == packed(call).tensors["v"].shape
    assert_same_elements(results, call.run())


def test_cutedsl_refuses_several_tokens_a_sequence():
    with pytest.raises(ValueError, match=r"one token for each of the 3 sequences, .* but has shape \[3, 2, 2, 72\]"):
        usual_call("cpu", tokens=2).run(cutedsl_form)


def test_takes_every_option_while_it_is_off(device):
    parameters = list(inspect.signature(sglang.fused_sigmoid_gating_delta_rule_update).parameters.values())
    assert [(each.name, each.default) for each in parameters[14:-1]] == list(OPTIONS.items())
    call = usual_call(device)
    unread = {"cache_steps": 4, "replayssm_g": SOME_TENSOR, "ring_indices": SOME_TENSOR, "k_states_buffer": SOME_TENSOR}
    assert_same_bits(call.with_options(**OPTIONS | unread).run(triton_form), call.run())


@pytest.mark.parametrize("name", LACKING)
def test_an_option_that_we_lack_is_refused_by_name(name):
    call = replace(usual_call("cpu").with_options(**{name: LACKING[name]}), function=triton_form)
    before = call.tensors["state"].clone()
    with pytest.raises(ValueError, match=f"Arcweld has no {name}, which must be off"):
        call.forward()
    assert torch.equal(call.tensors["state"], before)


@pytest.mark.parametrize("form", [triton_form, cutedsl_form])
def test_a_float16_pool(device, form):
    call = usual_call(device, tokens=1, state_dtype=torch.float16)
    assert_accurate(call, call.run(form))


def test_disable_state_update(device):
    call = usual_call(device)
    results = call.with_options(disable_state_update=True).run(triton_form)
    assert_same_bits(results, {"output": call.run()["output"], "state": call.tensors["state"]})


def test_cu_seqlens_count_through_the_rows(device):
    call = with_indices(usual_call(device), cu_seqlens=[0, 1, 5, 6])
    results = call.run(triton_form)
    assert results["output"].shape == call.tensors["v"].shape
    assert_same_elements(results, packed(call).run())


def test_spare_slots_are_not_read(device):
    call = usual_call(device)
    assert_same_bits(with_indices(call, slots=[3, 0, 1, 99]).run(triton_form), call.run())


def test_no_pool_means_states_of_0(device):
    call = usual_call(device)
    output = triton_form(**call.tensors | {"state": None, "slots": None}, **call.options)
    assert torch.equal(output, call.with_tensors(state=torch.zeros_like(call.tensors["state"])).forward())


@pytest.mark.parametrize("name", ["q", "v"])
def test_the_output_has_qs_dtype(device, name):
    call = usual_call(device)
    mixed = call.with_tensors(**{name: call.tensors[name].float()})
    exact = call.with_tensors(v=call.tensors["v"].float()).run()["output"]
    assert_same_bits({"": mixed.run(triton_form)["output"]}, {"": exact.to(mixed.tensors["q"].dtype)})


def verification(call, rows):
    """The call with a buffer of five rows for its steps, and its results as `step_states` gives them."""
    state = call.tensors["state"]
    buffer = torch.arange(5.0, device=state.device).view(5, 1, 1, 1, 1).repeat(1, 3, *state.shape[1:]).to(state.dtype)
    steps = torch.full_like(buffer[:3], torch.nan)
    expected = call.with_tensors(step_states=steps).run() | {"intermediate_states_buffer": buffer.clone()}
    for sequence, step in (~steps[:, :, 0, 0, 0].isnan()).nonzero().tolist():
        if rows[sequence] >= 0:
            expected["intermediate_states_buffer"][rows[sequence], step] = steps[sequence, step]
    call = with_indices(call.with_tensors(intermediate_states_buffer=buffer), intermediate_state_indices=rows)
    return replace(call, function=triton_form, written=("state", "intermediate_states_buffer")), expected


@pytest.mark.parametrize(
    ("rows", "indices"),
    [
        ([0, 1, 2, 3, 4], {}),
        ([4, 0, 2], {}),
        ([-1, 0, -1], {}),
        ([3, -1, 1], {}),
        ([-1, -1, -1], {}),
        ([2, 2, 0], {"slots": [3, -1, 1]}),
        ([0, 4, 0], {"slots": [-1, 3, 1]}),
        ([1, 3, 3], {"cu_seqlens": [0, 3, 4, 4]}),
    ],
    ids=str,
)
def test_intermediate_states_go_to_their_rows(device, rows, indices):
    call = with_indices(usual_call(device), **indices)
    call, expected = verification(packed(call) if "cu_seqlens" in indices else call, rows)
    assert_same_bits(call.run(), expected)


def test_intermediate_states_need_a_row_for_each_sequence():
    call, _ = verification(usual_call("cpu"), [0, 1, 2])
    with pytest.raises(ValueError, match=re.escape("a row for each of the 3 sequences, but has 2")):
        with_indices(call, intermediate_state_indices=[0, 1]).run()


@pytest.mark.unsanitized
def test_verification_can_be_captured(gpu):
    call, expected = verification(usual_call(gpu), [4, -1, 0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    graph.replay()
    assert_same_bits(results, expected)


def test_verification_compiles():
    call, expected = verification(usual_call("cpu"), [4, -1, 0])
    assert_same_bits(call.run(torch.compile(triton_form, fullgraph=True, backend="aot_eager")), expected)
