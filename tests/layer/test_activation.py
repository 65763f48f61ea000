import math
from functools import partial

import pytest
import torch

import arcweld
from arcweld import reference
from harness.calls import assert_accurate, assert_same_bits
from harness.layouts import LAYOUTS
from harness.ops.pointwise import ACTIVATIONS, SWIGLUS, merged_call, plain_call, split_call

# PyTorch's GELUs compute 1 + erf and 1 + tanh, which lose the tail even in float64.
EXACT_TAILS = {
    "silu": (-80, lambda x: x * x.sigmoid()),
    "gelu": (-12, lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": (-9.5, lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()),
    "sigmoid": (-80, torch.sigmoid),
}


def value_and_slope(function, x, *args):
    x = x.detach().requires_grad_()
    value = function(x, *args)
    return value.detach(), *torch.autograd.grad(value.sum(), x)


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("make", [plain_call, split_call, merged_call], ids=["plain", "split", "merged"])
def test_every_kind_is_accurate_and_has_the_same_bits_at_any_alignment(make, kind, device, dtype):
    call = make(device, dtype, kind=kind)
    results = call.run()
    assert_accurate(call, results)
    assert_same_bits(call.map(LAYOUTS["odd start"]).run(), results)


@pytest.mark.parametrize("name", SWIGLUS)
@pytest.mark.parametrize("make", [split_call, merged_call], ids=["split", "merged"])
def test_every_swiglu_is_accurate(make, name, device, dtype):
    assert_accurate(make(device, dtype, kind=SWIGLUS[name]))


@pytest.mark.parametrize("kind", ["gelu", SWIGLUS["gpt-oss"]], ids=["gelu", "gpt-oss"])
@pytest.mark.parametrize("rows", [(), (5,), (1, 2, 1, 1, 2, 1, 2)], ids=len)
@pytest.mark.parametrize("cols", [0, 3, 1032, 1037])
def test_interleaved_equals_the_split_form(kind, rows, cols, device, dtype):
    call = merged_call(device, dtype, rows=rows, cols=cols, kind=kind, interleaved=True)
    gate, up = (call.tensors["gate"][..., first::2].contiguous() for first in (0, 1))
    split = split_call(device, kind=kind).with_inputs(gate=gate, up=up, upstream_output=call.upstream).run()
    pairs = torch.stack([split["gate"], split["up"]], -1).flatten(-2)
    assert_same_bits(call.run(), {"output": split["output"], "gate": pairs})


def test_a_clamp_keeps_nan_cuts_infinities_and_passes_a_gradient_at_its_limit(device):
    kind = arcweld.Swiglu(gate_limit=30, up_limit=7, up_offset=1)
    pairs = [[30, 7], [30, -7], [math.inf, -math.inf], [math.nan, 1], [1, math.nan]]
    value, slope = value_and_slope(partial(arcweld.gated_activation, kind=kind), torch.tensor(pairs, device=device))
    assert value[:3, 0].tolist() == pytest.approx([240, -180, -180])
    assert slope[:3].flatten().tolist() == pytest.approx([8, 30, -6, 30, 0, 0])
    assert value[3:].isnan().all()


@pytest.mark.parametrize("kind", EXACT_TAILS)
def test_the_negative_tail_keeps_its_relative_accuracy(kind, device):
    lowest, exact = EXACT_TAILS[kind]
    x = torch.linspace(lowest, -2, 1001, device=device)
    truths = value_and_slope(exact, x.double())
    for result, truth in zip(value_and_slope(arcweld.activation, x, kind), truths, strict=True):
        torch.testing.assert_close(result.double(), truth, rtol=3e-5, atol=0)


def test_silu_of_minus_eight(device):
    assert arcweld.activation(torch.tensor(-8.0, device=device)).item() == pytest.approx(-0.002683, rel=1e-4)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_every_finite_bfloat16_gives_a_close_value_and_slope(kind, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.bfloat16)
    x = x[x.isfinite()]
    truths = value_and_slope(reference.activation, x.double(), kind)
    for result, truth in zip(value_and_slope(arcweld.activation, x, kind), truths, strict=True):
        torch.testing.assert_close(result, truth.bfloat16(), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_nan_stays_nan(kind, device, dtype):
    assert arcweld.activation(torch.full((9,), math.nan, dtype=dtype, device=device), kind).isnan().all()


@pytest.mark.parametrize("cols", [3420, 3421, 3422])
def test_a_misaligned_second_half_equals_the_split_form(cols, device):
    merged = merged_call(device, rows=(5,), cols=cols)
    results = merged.run()
    assert_accurate(merged, results)
    gate, up = (half.contiguous() for half in merged.tensors["gate"].chunk(2, -1))
    split = split_call(device).with_inputs(gate=gate, up=up, upstream_output=merged.upstream).run()
    assert_same_bits(results, {"output": split["output"], "gate": torch.cat([split["gate"], split["up"]], -1)})


@pytest.mark.parametrize("kind", [*ACTIVATIONS, *SWIGLUS.values()], ids=[*ACTIVATIONS, *SWIGLUS])
def test_the_gradient_of_up_alone_has_the_same_bits(kind, device):
    call = split_call(device, torch.float32, kind=kind)
    up = call.tensors["up"].clone().requires_grad_()
    arcweld.gated_activation(call.tensors["gate"], up, kind).backward(call.upstream)
    assert torch.equal(up.grad, call.run()["up"])


def test_no_columns(device):
    call = merged_call(device, cols=0)
    assert_accurate(call)


def test_bad_arguments(device):
    x = torch.ones(2, 6, device=device)
    plain, gated = arcweld.activation, arcweld.gated_activation
    interleaved, swiglu = partial(gated, interleaved=True), arcweld.Swiglu
    for function, arguments, error, message in [
        (plain, ([1.0],), TypeError, "activation: x must be a tensor, but is list"),
        (plain, (x.int(),), TypeError, "x must be bfloat16 or float16 or float32, but is int32"),
        (plain, (x.double(),), TypeError, "x must be .* but is float64"),
        (plain, (x, "swish"), ValueError, "kind must be 'silu', .* but is 'swish'"),
        (plain, (x, None), TypeError, "kind must be a string, but is NoneType"),
        (gated, (x, "silu"), TypeError, "gated_activation: up must be a tensor or None, but is str"),
        (gated, (x, x.half()), TypeError, "up must be float32 like gate, but is float16"),
        (gated, (x, x[:1]), ValueError, r"up must have shape .*\[2, 6\] as in gate, but has shape \[1, 6\]"),
        (gated, (x[:, :5],), ValueError, r"gate must have an even last dimension .* has shape \[2, 5\]"),
        (gated, (x[0, 0],), ValueError, r"gate must have an even last dimension .* has shape \[\]"),
        (gated, (x, x.to("meta")), ValueError, "up must be on .* like gate, but is on meta"),
        (interleaved, (x, x), ValueError, "up must be left out when gate is interleaved, but was given"),
        (interleaved, (x[:, :5],), ValueError, r"an interleaved gate must have an even last .* has shape \[2, 5\]"),
        (partial(gated, interleaved=None), (x,), TypeError, "interleaved must be a bool, but is NoneType"),
        (plain, (x, swiglu()), TypeError, "activation: kind must be a string, but is Swiglu"),
        (gated, (x, x, swiglu(up_limit=-7)), ValueError, "gated_activation: up_limit must be positive, but is -7"),
        (gated, (x, x, swiglu(gate_limit=math.nan)), ValueError, "gate_limit must be positive, but is nan"),
        (gated, (x, x, swiglu(activation_limit="7")), TypeError, "activation_limit must be a number or None"),
        (gated, (x, x, swiglu(alpha=math.inf)), ValueError, "alpha must be finite, but is inf"),
        (partial(swiglu, alpha=None), (), TypeError, "Swiglu: alpha must be a number, but is NoneType"),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)
