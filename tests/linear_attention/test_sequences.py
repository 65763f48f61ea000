"""What the delta rule and the convolution both promise of sequences, their bounds and their states."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

import arcweld
from arcweld._linear_attention import passes
from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.guards import run_guarded
from harness.ops.linear_attention import (
    BY_TOKEN,
    FUSED_HEADS,
    assert_within_bf16_bounds,
    conv_call,
    rule_call,
    stateless,
    tokens_of,
)

MAKERS = {
    "gdn_chunked": rule_call,
    "chunked_delta_rule": partial(rule_call, name="chunked_delta_rule"),
    "fused delta rule": partial(rule_call, **FUSED_HEADS),
    "causal_conv1d": conv_call,
}
PACKED = {"rows": (150,), "bounds": [3, 70, 70, 72, 140]}
BAD_BOUNDS = {
    "falling": [0, 90, 20, 100, 150],
    "negative": [-(2**31), 0, 5, 9, 150],
    "past the end": [0, 5, 9, 150, 151],
    "0 in 32 bits": [0, 2**32, 5, 9, 150],
    "overflowing": [-(2**63), 2**63 - 1, -(2**63), 2**63 - 1, 150],
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def parts_of(results, tokens, sequence):
    """Those that are one sequence's own."""
    by_token = {name: x[:, tokens] for name, x in results.items() if name in (*BY_TOKEN, "out")}
    return by_token | {name: x[sequence, None] for name, x in results.items() if "state" in name}


def test_a_sequence_is_the_same_alone_or_packed(make, device):
    is_fused = make is MAKERS["fused delta rule"] and arcweld.backend(device) == "hopper"
    call = make(device, torch.bfloat16 if is_fused else torch.float32, **PACKED)
    together = call.run()
    for sequence, bounds in enumerate(pairwise(PACKED["bounds"])):
        alone, packed = tokens_of(call, slice(*bounds), sequence).run(), parts_of(together, slice(*bounds), sequence)
        if make is conv_call or is_fused:
            assert_same_bits(packed, {name: alone[name] for name in packed})
        for name, result in packed.items():
            assert relative_error(result, alone[name].double()) < 1e-5, name


def with_nan(call, tokens, sequences=()):
    call = call.map(torch.clone)
    for name, tensor in call.inputs().items():
        if name in (*BY_TOKEN, "upstream_out"):
            tensor[:, tokens] = torch.nan
        elif "state" in name:
            tensor[list(sequences)] = torch.nan
    return call


def test_sequences_never_see_each_other(make, device):
    call = make(device, **PACKED)
    spoiled = with_nan(call, [*range(70), *range(72, 150)], (0, 1, 3))
    assert_same_bits(parts_of(spoiled.run(), slice(70, 72), 2), parts_of(call.run(), slice(70, 72), 2))


def test_tokens_in_no_sequence_give_0_and_reach_nothing(make, device):
    call, outside = make(device, **PACKED), [*range(3), *range(140, 150)]
    results = with_nan(call, outside).run()
    assert_same_bits(results, call.run())
    assert not any(results[name][:, outside].any() for name in results.keys() & {*BY_TOKEN, "out"})


@pytest.mark.parametrize("bounds", [[4], [0, 0], [9, 9, 9]], ids=str)
def test_no_token_in_any_sequence(make, device, bounds):
    call = make(device, rows=(9,), bounds=bounds)
    results = call.run()
    assert torch.equal(results.pop("state"), call.tensors["initial_state"])
    assert torch.equal(results.pop("initial_state"), call.upstream["state"])
    assert not any(result.any() for result in results.values())


def test_a_gradient_for_the_state_alone(make, device):
    call = make(device, rows=(2, 5))
    expected = call.with_inputs(upstream_out=torch.zeros_like(call.upstream["out"])).run()
    for name, result in replace(call, upstream={"state": call.upstream["state"]}).run().items():
        assert torch.equal(result, expected[name]), name


def test_no_state_goes_in_or_out_by_default(make, device):
    call = stateless(make(device, **PACKED))
    assert call.forward().state is None
    (assert_within_bf16_bounds if make is MAKERS["fused delta rule"] else assert_accurate)(call, call.run())


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_bad_bounds_raise_on_the_cpu_and_when_checked(make, device, bounds):
    call = make(device, rows=(150,), bounds=BAD_BOUNDS[bounds])
    with arcweld.checked(), pytest.raises(IndexError, match=r"cu_seqlens must not fall or leave \[0, 150\], but is"):
        call.forward()


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_bad_bounds_give_nan_and_no_gradient_on_a_gpu(make, device, bounds, monkeypatch):
    if device.type == "cpu" and make is conv_call:
        pytest.skip("only a GPU's kernel meets bad bounds")
    monkeypatch.setattr(passes, "check_bounds", lambda *_: None)  # The rule then runs as it does on a GPU.
    results = run_guarded(make("cpu", rows=(150,), bounds=BAD_BOUNDS[bounds]), device)
    assert all(results.pop(name).isnan().all() for name in ("out", "state"))
    assert not any(gradient.any() for gradient in results.values())


@pytest.mark.unsanitized
def test_a_graph_follows_its_bounds(make, gpu):
    call, other = make(gpu, **PACKED), make(gpu, rows=(150,), bounds=[0, 1, 66, 149, 150])
    expected, graph = other.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = call.run()
    call.tensors["cu_seqlens"].copy_(other.tensors["cu_seqlens"])
    graph.replay()
    assert_same_bits(results, expected)
