import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits, run_on_threads
from harness.guards import run_on_poisoned_memory
from harness.ops.linear_attention import conv_call, stateless, tokens_of

WIDTHS = pytest.mark.parametrize("width", [2, 3, 4])


@WIDTHS
@pytest.mark.parametrize("activation", ["silu", None])
def test_is_pytorchs_padded_convolution(device, width, activation):
    call = stateless(conv_call(device, torch.float32, rows=(2, 70), width=width, activation=activation))
    x, weight, bias = (call.tensors[name].cpu().double() for name in ("x", "weight", "bias"))
    expected = torch.conv1d(x.mT, weight[:, None], bias, padding=width - 1, groups=len(weight))[..., :70].mT
    expected = expected if activation is None else torch.nn.functional.silu(expected)
    torch.testing.assert_close(call.forward().out.cpu(), expected.float())
    assert_accurate(call)


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_short_sequences_at_every_place_round_a_runs_edge(device, dtype, width):
    """The CPU's runs have 128 rows, and a GPU's here have 16 or fewer."""
    for first in range(120, 132):
        bounds = torch.tensor([first, 0, 1, 2, 0, 3, 4, 0]).cumsum(0).tolist()
        for each, length in ((bounds, bounds[-1]), ([0, *bounds, 256], 256)):
            call = conv_call(device, dtype, rows=(length,), bounds=each, width=width, channels=8)
            assert_accurate(call, run_on_poisoned_memory(call))


@WIDTHS
def test_a_prefill_and_then_decoding_has_the_bits_of_one_pass(device, width):
    call = conv_call(device, rows=(3, 12), width=width)
    whole, outs, state = call.forward(), [], call.tensors["initial_state"]
    for tokens in (slice(7), slice(7, 8), slice(8, 8), slice(8, 9), slice(9, 12)):
        scan = tokens_of(call, tokens).with_tensors(initial_state=state).forward()
        outs, state = [*outs, scan.out], scan.state
    assert_same_bits({"out": torch.cat(outs, 1), "state": state}, vars(whole))


@WIDTHS
def test_an_infinity_reaches_only_the_outputs_that_weigh_it(device, width):
    call = conv_call(device, rows=(1, 12), width=width, activation=None)
    call.tensors["x"][0, 2] = call.upstream["out"][0, 8] = torch.inf
    results = call.run()
    assert results["out"][0].isfinite().all(1).tolist() == [not 2 <= t < 2 + width for t in range(12)]
    assert results["x"][0].isfinite().all(1).tolist() == [not 8 - width < t <= 8 for t in range(12)]


def test_each_tensor_has_a_dtype_of_its_own(device):
    call = conv_call(device)
    dtypes = {"weight": torch.float32, "bias": torch.float16, "initial_state": torch.bfloat16}
    assert_accurate(call.with_tensors(**{name: call.tensors[name].to(dtype) for name, dtype in dtypes.items()}))


def test_the_bits_are_the_same_on_any_number_of_threads():
    call = conv_call("cpu", torch.float32, rows=(3, 100), channels=300)
    assert_same_bits(run_on_threads(call, 3), run_on_threads(call, 1))


@pytest.mark.unsanitized
def test_a_long_sum_of_one_sign_keeps_its_accuracy(device):
    x, weight = torch.full((1, 200_000, 8), 0.1, device=device), torch.ones(8, 4, device=device, requires_grad=True)
    arcweld.causal_conv1d(x, weight, activation=None).out.sum().backward()
    expected = (200_000 - torch.arange(3, -1, -1, device=device)) * x[0, 0, :, None]
    torch.testing.assert_close(weight.grad, expected, rtol=1e-5, atol=0)


@pytest.mark.unsanitized
def test_a_models_size(gpu):
    assert_accurate(conv_call(gpu, rows=(4100,), channels=8192).without("bias"))


@pytest.mark.parametrize("bounds", [None, [0, 5, 46, 46, 57, 130, 199]], ids=["rows", "packed"])
def test_the_bits_are_the_same_in_any_layout(device, bounds):
    """On a GPU only the usual layout takes its rows in bursts."""
    call = conv_call(device, rows=(2, 101) if bounds is None else (202,), bounds=bounds, width=4, channels=72)
    x = call.tensors["x"].detach()
    misaligned = torch.cat([x[..., :1], x], -1)[..., 1:]
    assert_same_bits(call.with_tensors(x=misaligned).run(), call.run())
