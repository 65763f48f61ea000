"""The whole expert layer."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.experts import biased_mlp_call, mlp_call, with_transposed_storage
from harness.ops.pointwise import ACTIVATIONS, SWIGLUS


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_has_every_activation(device, dtype, kind):
    assert_accurate(mlp_call(device, dtype, rows=(150,), inner=72).with_options(kind=kind))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kind", ["gelu", *SWIGLUS])
def test_has_biases_and_clamps_in_either_order(device, dtype, kind, interleaved):
    call = biased_mlp_call(device, dtype, rows=(150,), inner=104, kind=SWIGLUS.get(kind, kind), interleaved=interleaved)
    assert_accurate(call)
    assert_accurate(with_transposed_storage(call))


@pytest.mark.parametrize("wanted", ["weights", "gate_up_bias", "down_bias"])
def test_one_gradient_alone_has_the_same_bits(device, wanted):
    call = biased_mlp_call(device)
    assert torch.equal(replace(call, differentiable=(wanted,)).run()[wanted], call.run()[wanted])


@pytest.mark.parametrize("wanted", ["x", "weights", "gate_up", "down"])
def test_one_gradient_alone_has_the_same_bits_without_biases(device, wanted):
    call = mlp_call(device, rows=(150,), inner=136)
    assert torch.equal(replace(call, differentiable=(wanted,)).run()[wanted], call.run()[wanted])


def test_gives_transposed_weights_their_gradients_in_the_same_order(device):
    results = with_transposed_storage(biased_mlp_call(device)).run()
    assert results["gate_up"].mT.is_contiguous()
    assert results["down"].mT.is_contiguous()


@pytest.mark.parametrize("shape", [{"width": 0}, {"inner": 0}, {"k": 0}], ids=["H = 0", "F = 0", "k = 0"])
def test_biases_reach_the_results_at_empty_sizes(device, shape):
    assert_accurate(biased_mlp_call(device, **shape))


@pytest.mark.unsanitized
def test_the_widths_of_gpt_oss(gpu):
    assert_accurate(with_transposed_storage(biased_mlp_call(gpu, rows=(700,), k=2, width=2880, inner=2880)))


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("width", "inner"), [(16392, 136), (136, 1024), (136, 1032)], ids=["many k-steps", "gathered", "copied"]
)
def test_wide_layers(gpu, width, inner):
    call = mlp_call(gpu, rows=(3000,), k=2, width=width, inner=inner, experts=40)
    assert_accurate(call)
    assert_accurate(with_transposed_storage(call))


def test_rows_that_must_be_copied_give_the_bits_of_those_that_are_gathered(device):
    call = mlp_call(device, rows=(700,), width=200, inner=136)
    copied = replace(call.with_tensors(x=call.tensors["x"].T.contiguous().T), upstream=call.upstream.T.contiguous().T)
    assert_same_bits(copied.run(), call.run())


@settings(max_examples=20)
@given(
    tokens=st.integers(8, 400),
    k=st.integers(1, 4),
    experts=st.integers(1, 9),
    skipped=st.sampled_from([0, 0.5]),
    width=st.sampled_from([24, 37, 264]),
    inner=st.sampled_from([8, 20, 64, 200]),
    is_transposed=st.booleans(),
    seed=st.integers(0, 99),
)
def test_takes_any_routing(device, tokens, is_transposed, **sizes):
    call = mlp_call(device, rows=(tokens,), **sizes)
    assert_accurate(with_transposed_storage(call) if is_transposed else call)


@pytest.mark.unsanitized
def test_deals_out_many_more_tiles_than_run_at_once(gpu):
    call = mlp_call(gpu, rows=(4000,), k=8, width=520, inner=328, experts=70)
    assert_accurate(call)
    assert_accurate(with_transposed_storage(call))


@pytest.mark.parametrize("make", [mlp_call, biased_mlp_call])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_equals_its_parts_in_training_and_in_inference(device, dtype, is_transposed, make):
    call = make(device, dtype, rows=(200,), inner=136)
    call = with_transposed_storage(call) if is_transposed else call
    x, weights, gate_up, down, expert_ids, *biases = call.tensors.values()
    gate_up_bias, down_bias = biases or (None, None)
    plan = arcweld.moe_plan(expert_ids, len(down))
    projected = arcweld.grouped_linear(arcweld.moe_dispatch(x, plan), gate_up, plan, gate_up_bias)
    activated = arcweld.gated_activation(projected, **call.options)
    expected = arcweld.moe_combine(arcweld.grouped_linear(activated, down, plan, down_bias), weights, plan)
    assert torch.equal(call.forward(), expected)
    assert torch.equal(call.run()["output"], expected)


@pytest.mark.parametrize("make", [mlp_call, biased_mlp_call])
def test_skipped_slots_and_empty_experts_get_no_gradient(device, dtype, make):
    call = make(device, dtype, skipped=0.5)
    ids = call.tensors["expert_ids"]
    is_skipped = (ids < 0) | (ids >= 4)
    results = call.with_tensors(weights=call.tensors["weights"].masked_fill(is_skipped, torch.nan)).run()
    assert_same_bits(results, call.run())
    assert torch.equal(results["weights"] == 0, is_skipped)
    assert not (ids == 1).any()
    assert not any(results[name][1].any() for name in results if name.startswith(("gate_up", "down")))


def test_gives_zeros_when_every_slot_is_skipped(device):
    assert not any(result.any() for result in mlp_call(device, skipped=1).run().values())


@pytest.mark.parametrize("shape", [{"width": 0}, {"inner": 0}, {"k": 0}], ids=["H = 0", "F = 0", "k = 0"])
def test_takes_empty_sizes(device, shape):
    assert not any(result.any() for result in mlp_call(device, **shape).run().values())


def test_takes_fp32_router_weights_beside_16_bit_rows(device):
    call = mlp_call(device)
    assert_accurate(call.with_tensors(weights=call.tensors["weights"].float()))


def test_keeps_only_the_gate_and_up_beside_its_inputs(device):
    call = mlp_call(device, rows=(50,), k=3, inner=40)
    inputs = {tensor.data_ptr() for tensor in call.tensors.values()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        arcweld.moe_mlp(**call.leaves())
    assert [t.shape for t in saved if t.is_floating_point() and t.data_ptr() not in inputs] == [(150, 80)]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[1:], ValueError, r"the plan doesn't fit: x must have .* \[3, 9, 3\], but has shape \[2, 9,"),
        ("weights", lambda w: w[..., 1:], ValueError, r"the plan doesn't fit: weights must .* has shape \[3, 9, 2\]"),
        ("expert_ids", lambda ids: None, TypeError, "expert_ids must be a tensor, but is NoneType"),
        ("gate_up", lambda w: w[0], ValueError, r"gate_up must have shape \[E, 2 \* F, H\], but has shape \[80, 72\]"),
        ("gate_up", lambda w: w[:, :40], ValueError, r"gate_up must have shape .* with F = 40 from down"),
        ("gate_up", lambda w: w.mT, ValueError, r"gate_up must have shape .* but has shape \[4, 72, 80\]"),
        ("down", lambda w: w[1:], ValueError, r"the plan doesn't fit: it has 4 experts, but down has shape \[3,"),
        ("down", lambda w: w.float(), TypeError, "down must be bfloat16 like x, but is float32"),
        ("gate_up_bias", lambda b: b[:, :40], ValueError, r"gate_up_bias must have shape .* but has shape \[4, 40\]"),
        ("down_bias", lambda b: b[0], ValueError, r"down_bias must have shape .* but has shape \[72\]"),
        ("down_bias", lambda b: 1.0, TypeError, "down_bias must be a tensor or None, but is float"),
    ],
)
def test_refuses_bad_arguments(device, name, change, error, message):
    call = biased_mlp_call(device)
    with pytest.raises(error, match=f"moe_mlp: {message}"):
        call.with_tensors(**{name: change(call.tensors[name])}).forward()


def test_refuses_an_unknown_activation(device):
    with pytest.raises(ValueError, match=r"moe_mlp: kind must be 'silu', .* but is 'swish'"):
        mlp_call(device).with_options(kind="swish").forward()
