"""Reductions, divisors, masks and upstream scalars, on every loss that has them."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from harness.calls import assert_accurate, assert_same_bits, changed, outputs_by_name, with_options
from harness.ops.distill import linear_distill_call
from harness.ops.head import head_loss_call, in_chunks
from harness.ops.loss import LOSSES
from harness.tokens import IGNORED

MAKERS = {
    "linear_cross_entropy": head_loss_call,
    "linear_cross_entropy_recomputed": with_options(head_loss_call, recompute=True),
    "linear_cross_entropy_in_chunks": changed(partial(head_loss_call, bias=False), in_chunks),
    "linear_distill_loss": linear_distill_call,
    "linear_distill_loss_in_chunks": changed(partial(linear_distill_call, kind="jsd"), in_chunks, budget=200_000),
    **{name: LOSSES[name] for name in ("cross_entropy", "z_loss", "distill_forward_kl", "grpo_loss")},
}
REDUCTIONS = ["none", "sum", "mean"]


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def loss_name(call):
    (name,) = outputs_by_name(call.upstream)
    return name


def with_upstream(call, value):
    ((name, gradient),) = call.upstreams().items()
    return call.with_inputs(**{name: torch.full_like(gradient, value)})


def unmasked(call):
    return call.tensors["mask"] if "mask" in call.tensors else call.tensors["target"] != IGNORED


def mask_out(call, rows):
    """Masks the rows, and fills every float that belongs to them with NaN."""
    if "mask" in call.tensors:
        call.tensors["mask"][rows] = False
    else:
        call.tensors["target"][rows] = IGNORED
    for tensor in call.inputs().values():
        if tensor.is_floating_point() and tensor.shape[: rows.ndim] == rows.shape:
            tensor[rows] = math.nan


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_masked_row_counts_for_nothing_whatever_it_holds(make, device, reduction):
    call = make(device, reduction=reduction)
    clean, masked = call.run(), ~unmasked(call)
    assert_accurate(call, clean)
    mask_out(call, masked)
    results = call.run()
    assert_same_bits(results, clean)
    assert not any(result[masked].any() for result in results.values() if result.shape[:2] == masked.shape)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_wholly_masked_batch_gives_a_differentiable_zero(make, device, reduction):
    call = make(device, reduction=reduction)
    mask_out(call, torch.ones_like(unmasked(call)))
    assert not any(result.any() for result in call.run().values())
    if reduction == "mean":
        assert not any(result.any() for result in call.with_options(divisor=unmasked(call).sum()).run().values())


@pytest.mark.parametrize(
    "divisor_dtype", [None, torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.int64]
)
def test_a_divisor_is_a_number_or_a_device_scalar(make, device, divisor_dtype):
    call = make(device)
    by_number = call.with_options(divisor=7.0).run()
    if divisor_dtype is None:
        assert_accurate(call.with_options(divisor=7), by_number)
        assert_same_bits(call.with_options(divisor=7).run(), by_number)
    else:
        assert_same_bits(
            call.with_options(divisor=torch.tensor(7, dtype=divisor_dtype, device=device)).run(), by_number
        )


def test_a_divisor_gets_no_gradient(make):
    call, divisor = make("cpu"), torch.tensor(7.0, requires_grad=True)
    outputs_by_name(call.function(**call.leaves(), **call.options, divisor=divisor))[loss_name(call)].backward()
    assert divisor.grad is None


def test_micro_batches_with_one_divisor_weigh_every_token_alike(make, device):
    whole = make(device, torch.float32, rows=(5,))
    assert unmasked(whole).tolist() == [True, True, True, False, True]
    by_token = {name: tensor for name, tensor in whole.tensors.items() if len(tensor) == 5}
    parts = [
        whole.with_tensors(**{name: tensor[rows] for name, tensor in by_token.items()}).with_options(divisor=4).run()
        for rows in (slice(0, 1), slice(1, 5))
    ]
    expected = whole.run()
    for name in (loss_name(whole), *whole.differentiable):
        pieces = [part[name] for part in parts]
        torch.testing.assert_close(torch.cat(pieces) if name in by_token else sum(pieces), expected[name])


@pytest.mark.parametrize("scalar", [0.0, -1.0, 0.3, 1 + 2.0**-10, 1024.0])
def test_any_upstream_scalar(make, device, scalar):
    assert_accurate(with_upstream(make(device, torch.float16 if scalar > 2 else torch.float32), scalar))


def test_each_backward_takes_its_own_upstream_scalar(make, device):
    call = make(device)
    for scalars in [(1.0, 3.0, 1.0), (3.0, 1.0, 1.0)]:
        leaves = call.leaves()
        output = call.function(**leaves, **call.options)
        turns = [with_upstream(call, scalar) for scalar in scalars]
        results = [turn.differentiate(output, leaves, retain_graph=True) for turn in turns]
        for turn, result in zip(turns, results, strict=True):
            assert_accurate(turn, result)


def test_gradients_accumulate_after_the_first_is_changed_in_place(make, device):
    call = make(device)
    leaves, expected = call.leaves(), call.run()
    loss = outputs_by_name(call.function(**leaves, **call.options))[loss_name(call)]
    loss.backward(retain_graph=True)
    for name in call.differentiable:
        leaves[name].grad.mul_(3)
    loss.backward()
    for name in call.differentiable:
        torch.testing.assert_close(leaves[name].grad, 3 * expected[name] + expected[name])


def test_a_loss_can_be_scaled_in_place(make, device):
    call = make(device, torch.float32)
    leaves, expected = call.leaves(), with_upstream(call, 0.25).run()
    loss = outputs_by_name(call.function(**leaves, **call.options))[loss_name(call)]
    loss /= 4
    loss.backward()
    for name in call.differentiable:
        assert torch.equal(leaves[name].grad, expected[name])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_results_have_the_same_bits_without_gradients(make, device, dtype, reduction):
    call = make(device, dtype, reduction=reduction)
    alone, results = replace(call, differentiable=()).run(), call.run()
    assert_same_bits(alone, {name: results[name] for name in alone})


@pytest.mark.unsanitized
def test_a_graph_decides_the_upstream_scalar_and_the_divisor_on_the_device(make, gpu):
    call = make(gpu).with_tensors(divisor=torch.tensor(1.0, device=gpu))
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    for scalar, divisor in [(1.0, 5.0), (0.5, 9.0), (1.0, 2.0)]:
        call.tensors["divisor"].fill_(divisor)
        call.upstreams()[f"upstream_{loss_name(call)}"].fill_(scalar)
        graph.replay()
        assert_same_bits(results, call.run())


@pytest.mark.parametrize(
    ("options", "error", "argument"),
    [
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        ({"reduction": None}, TypeError, "reduction"),
        ({"divisor": 0}, ValueError, "divisor"),
        ({"divisor": -1.0}, ValueError, "divisor"),
        ({"divisor": math.nan}, ValueError, "divisor"),
        ({"divisor": "4"}, TypeError, "divisor"),
        ({"divisor": torch.ones(2)}, ValueError, "divisor"),
        ({"divisor": 4, "reduction": "sum"}, ValueError, "divisor"),
    ],
    ids=str,
)
def test_a_bad_reduction_or_divisor_is_named(make, options, error, argument):
    call = make("cpu")
    with pytest.raises(error, match=rf"^{call.function.__name__}: .*{argument}"):
        call.with_options(**options).forward()
