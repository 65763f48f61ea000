"""On a GPU an fp32 product is put together from TF32 ones. That mustn't show, anywhere in fp32's range."""

import math

import pytest
import torch

from harness.calls import assert_accurate, relative_error
from harness.ops.experts import linear_call
from harness.ops.head import head_call, head_loss_call

LARGEST = torch.finfo(torch.float32).max
# 1 and 0.5 have no low part, and the low parts of 1 ± 2^-14 have opposite signs.
ORDINARY = (0.0, 1.0, -0.5, 1 + 2**-14, 1 - 2**-14, -1 / 3)
EXTREME = (math.inf, -math.inf, math.nan, LARGEST, -LARGEST * (1 - 2**-13), 1e30 * (1 - 2**-14), -1.7e30, 1.3e-37)
# The first is the GPU's own NaN, which would carry into the sign if it were rounded as an integer.
NAN_BITS = (0x7FFFFFFF, -1, 0x7F800001)


def one_expert(device, rows, depth, width):
    call = linear_call(device, torch.float32, rows=(rows,), depth=depth, width=width, experts=1, skipped=0)
    call.tensors["bias"].zero_()
    return call


# With one term in each sum, each of the three layouts gives the outer product of two vectors.
def outer_as_output(left, right):
    call = one_expert(left.device, len(left), 1, len(right))
    return call.with_tensors(x=left[:, None], weight=right[None, :, None]).forward()


def outer_as_input_gradient(left, right):
    call = one_expert(left.device, len(left), len(right), 1)
    return call.with_inputs(upstream_output=left[:, None], weight=right[None, None]).run()["x"]


def outer_as_weight_gradient(left, right):
    call = one_expert(left.device, 1, len(right), len(left))
    return call.with_inputs(upstream_output=left[None], x=right[None]).run()["weight"][0]


@pytest.mark.parametrize("outer", [outer_as_output, outer_as_input_gradient, outer_as_weight_gradient])
def test_products_of_special_values(device, outer):
    nans = torch.tensor(NAN_BITS, dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor(ORDINARY + EXTREME), nans]).to(device)
    # Within an error of the largest float, a product may fall on either side of it.
    is_clear = (torch.outer(values.double(), values.double()).abs() / LARGEST - 1).abs().nan_to_num(1) > 1e-6
    is_clear |= (values == 1)[:, None] | (values == 1)
    actual, expected = outer(values, values)[is_clear], torch.outer(values, values)[is_clear]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-43, equal_nan=True)


def test_infinities_of_both_signs_give_nan_and_spare_other_sums(device):
    call = one_expert(device, 3, 100, 5)
    call.tensors["weight"].abs_()
    clean = call.forward()
    call.tensors["x"][0, [3, 70]] = torch.tensor([math.inf, -math.inf], device=device)
    call.tensors["x"][1, 40] = -math.inf
    output = call.forward()
    assert output[0].isnan().all()
    assert output[1].isneginf().all()
    assert torch.equal(output[2], clean[2])


@pytest.mark.parametrize(
    ("x_scale", "weight_scale"), [(1e-38, 1e37), (1e36, 1e-37), (1e-19, 1e-19), (3e37, 1e-3), (1e18, 1e18)]
)
def test_accuracy_at_the_ends_of_the_range(device, x_scale, weight_scale):
    call = one_expert(device, 40, 72, 40)
    call.tensors["x"].mul_(x_scale)
    call.tensors["weight"].mul_(weight_scale)
    assert relative_error(call.forward(), call.truth()["output"]) <= 2e-6


@pytest.mark.parametrize("width", [8, 64, 1024])
@pytest.mark.parametrize("deviation", [3.0, 30.0])
def test_the_heads_accuracy_where_the_softmax_magnifies_errors(gpu, width, deviation):
    call = head_call(gpu, torch.float32, rows=(1024,), width=width, vocab=2048, deviation=deviation, bias=False)
    assert_accurate(call.with_tensors(target=(call.tensors["hidden"] @ call.tensors["weight"].T).argmax(-1)))


@pytest.mark.unsanitized
@pytest.mark.parametrize(("tokens", "width", "vocab"), [(256, 8192, 8192), (64, 256, 262_144), (65_536, 64, 256)])
@pytest.mark.parametrize("signs", ["both", "one"])
@pytest.mark.parametrize("recompute", [True, False], ids=["recompute", "keep"])
def test_the_heads_accuracy_over_long_sums(gpu, tokens, width, vocab, signs, recompute):
    call = head_loss_call(gpu, torch.float32, rows=(tokens,), width=width, vocab=vocab)
    if signs == "one":
        call.tensors["hidden"].abs_()
        call.tensors["weight"].abs_()
    assert_accurate(call.with_options(recompute=recompute))
