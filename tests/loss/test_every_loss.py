"""What all ops on logits promise. `tests/test_reductions.py` has their reductions and masks."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from harness.calls import assert_accurate, assert_same_bits, outputs_by_name, relative_error, run_on_threads
from harness.ops.loss import LOSSES, cross_entropy_call, z_loss_call
from harness.tokens import assert_keeps_fp32_accuracy


def test_is_accurate_row_by_row(make_unreduced, device, dtype):
    call = make_unreduced(device, dtype, vocab=5000)
    results = call.run()
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


def test_is_accurate_in_one_pass(make_loss, device, dtype):
    assert_accurate(make_loss(device, dtype, vocab=5000))


@pytest.mark.parametrize(("deviation", "shift"), [(0.01, 0), (12, 0), (3, 60), (3, -60)])
def test_flat_peaked_shifted_and_negative_logits(make_unreduced, device, dtype, deviation, shift):
    assert_accurate(make_unreduced(device, dtype, deviation=deviation, shift=shift))


@pytest.mark.parametrize("ends", [(-300, 0), (0, -300)], ids=["rising", "falling"])
def test_logits_that_span_more_than_an_exponent_holds(make_loss, device, ends):
    ramp = torch.linspace(*ends, 20_000, device=device)
    assert_accurate(make_loss(device, torch.float32, rows=(6,), vocab=20_000, shift=ramp, reduction="sum"))


@given(
    name=st.sampled_from(list(LOSSES)),
    rows=st.lists(st.integers(2, 6), min_size=2, max_size=3).map(tuple),
    vocab=st.integers(2, 3000),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    reduction=st.sampled_from(["none", "sum", "mean"]),
)
def test_any_shape(device, name, rows, vocab, dtype, reduction):
    assert_accurate(LOSSES[name](device, dtype, rows=rows, vocab=vocab, reduction=reduction))


def test_banned_tokens_are_as_good_as_absent(make_unreduced, device, dtype):
    narrow = make_unreduced(device, dtype)
    columns = 3000 + 2 * torch.arange(517, device=device)
    wide = {}
    for name in narrow.tensors.keys() & {"logits", "teacher"}:
        is_probability = name == "teacher" and narrow.options["teacher_format"] == "probabilities"
        wide[name] = narrow.tensors[name].new_full((3, 11, 7001), 0 if is_probability else -math.inf)
        wide[name][..., columns] = narrow.tensors[name]
    if "class_weight" in narrow.tensors:
        wide["class_weight"] = torch.ones(7001, device=device).index_put((columns,), narrow.tensors["class_weight"])
    if (target := narrow.tensors.get("target")) is not None:
        wide["target"] = torch.where(target < 0, target, 3000 + 2 * target)

    results = narrow.with_tensors(**wide).run()
    gradient = results["logits"]
    results["logits"] = gradient[..., columns]
    if "argmax" in results:
        results["argmax"] = torch.where(target < 0, results["argmax"], (results["argmax"] - 3000) // 2)
    assert_accurate(narrow, results)
    assert not gradient.index_fill(-1, columns, 0).any()


@pytest.mark.parametrize("column", [0, 516])
def test_nan_in_a_live_row_shows_there_alone(make_unreduced, device, column):
    call = make_unreduced(device, rows=(9,))
    clean = call.run()
    call.tensors["logits"][1, column] = math.nan
    results = call.run()
    assert all(results[name][1].isnan() for name in outputs_by_name(call.upstream))
    assert results["logits"][1].isnan().any()
    for name in (*outputs_by_name(call.upstream), "logits"):
        assert torch.equal(results[name][[0, *range(2, 9)]], clean[name][[0, *range(2, 9)]])


def test_two_losses_on_one_logits_tensor(device, dtype):
    first = cross_entropy_call(device, dtype)
    second = z_loss_call(device, dtype).with_tensors(logits=first.tensors["logits"])

    def total(ops, logits, target, mask):
        return ops.cross_entropy(logits, target) + 0.01 * ops.z_loss(logits, mask=mask)

    both = replace(
        first.with_tensors(**second.tensors),
        function=lambda **tensors: total(arcweld, **tensors),
        reference=lambda **tensors: total(arcweld.reference, **tensors),
        options={},
    )
    assert_accurate(both)


def test_fp16_loss_scaling_keeps_what_an_unscaled_gradient_would_lose(make_loss, device):
    call = make_loss(device, torch.float16, rows=(6,), vocab=30_000, deviation=1).with_options(divisor=2.0**16)
    assert (call.run()["logits"] == 0).float().mean() > 0.9
    scaled = call.with_inputs(**{name: one * 2.0**16 for name, one in call.upstreams().items()})
    results = scaled.run()
    assert_accurate(scaled, results)
    assert relative_error(results["logits"], scaled.truth()["logits"]) < 2e-3


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(make_loss):
    call = make_loss("cpu", torch.float32, rows=(300,), vocab=1500)
    assert_same_bits(run_on_threads(call, 5), run_on_threads(call, 1))
