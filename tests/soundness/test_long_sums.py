"""Sums of very many terms of one sign, in fp32. Equal terms are the worst: each addition rounds the same way."""

import pytest
import torch

import arcweld
from harness.calls import relative_error
from harness.ops.experts import linear_call
from harness.ops.head import head_call, head_stats_call
from harness.ops.norm import norm_call

LONG = 2**18
BOUND = 1e-5  # What the accuracy rule allows, however good PyTorch's own sums are.
# The CPU has one kernel for a product's result of up to 16 rows, and another for more.
HEIGHTS = (8, 24)


def repeated(tensor, count, dim=0):
    """The first slice, so many times."""
    return tensor.narrow(dim, 0, 1).repeat_interleave(count, dim)


def assert_sums_are_multiples(call, row_inputs, sums, rows):
    """With one row many times over, each of `sums` is a multiple of that row's."""
    inputs = call.inputs()
    results = call.with_inputs(**{name: repeated(inputs[name], rows) for name in row_inputs}).run()
    truth = call.truth()
    for name in sums:
        assert relative_error(results[name], rows * truth[name]) <= BOUND, name


@pytest.mark.parametrize("vocab", HEIGHTS)
def test_the_heads_gradients_over_the_tokens(device, vocab):
    call = head_call(device, torch.float32, rows=(1,), width=8, vocab=vocab)
    assert_sums_are_multiples(call, ("hidden", "target", "upstream_output"), ("weight", "bias"), 4 * LONG)


@pytest.mark.parametrize("tokens", HEIGHTS)
def test_the_heads_hidden_gradient_over_the_vocabulary(device, tokens):
    call = head_stats_call(device, torch.float32, rows=(tokens,), width=8, vocab=1, through=("lse",), bias=False)
    results = call.with_tensors(weight=repeated(call.tensors["weight"], 2 * LONG + 1)).run()
    assert relative_error(results["hidden"], call.truth()["hidden"]) <= BOUND


@pytest.mark.parametrize("width", HEIGHTS)
def test_an_experts_gradients_over_its_rows(device, width):
    call = linear_call(device, torch.float32, rows=(1,), depth=8, width=width, experts=1, skipped=0)
    assert_sums_are_multiples(call, ("x", "expert_ids", "upstream_output"), ("weight", "bias"), 2 * LONG)


@pytest.mark.parametrize("rows", HEIGHTS)
def test_an_experts_product_over_its_features(device, rows):
    call = linear_call(device, torch.float32, rows=(rows,), depth=1, width=8, experts=1, skipped=0)
    deep = call.with_tensors(x=repeated(call.tensors["x"], LONG, 1), weight=repeated(call.tensors["weight"], LONG, 2))
    assert relative_error(deep.forward(), deep.truth()["output"]) <= BOUND


def test_an_infinite_term_stays_infinite(device):
    call = linear_call(device, torch.float32, rows=(10000,), depth=8, width=8, experts=1, skipped=0)
    call.tensors["x"].abs_()
    call.upstream[0] = torch.inf
    results = call.run()
    assert results["weight"].isposinf().all()
    assert results["bias"].isposinf().all()


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_norms_gradients_over_the_rows(device, name):
    call = norm_call(name, device, torch.float32, rows=(1,), width=16)
    assert_sums_are_multiples(call, ("x", "upstream_output"), call.tensors.keys() - {"x"}, LONG)


def test_a_norms_gradients_over_more_rows_than_a_wave_of_blocks_can_sum(gpu):
    dtypes = {"weight": torch.float32, "bias": torch.float32}
    call = norm_call("layer_norm", gpu, torch.bfloat16, rows=(1,), width=8192, dtypes=dtypes)
    truth, leaves = call.truth(), call.leaves()
    normed = arcweld.layer_norm(call.tensors["x"].expand(LONG, -1), leaves["weight"], leaves["bias"])
    normed.backward(call.upstream.expand(LONG, -1))
    for name in dtypes:
        assert relative_error(leaves[name].grad, LONG * truth[name]) <= BOUND, name


def test_a_loss_over_its_rows(device):
    logits, target = torch.tensor([[0.3, 1.1]], device=device), torch.zeros(LONG, dtype=torch.long, device=device)
    truth = LONG * arcweld.reference.cross_entropy(logits.double(), target[:1])
    assert relative_error(arcweld.cross_entropy(logits.expand(LONG, -1), target, reduction="sum"), truth) <= BOUND
