from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn import functional

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error, run_on_threads
from harness.layouts import LAYOUTS, contiguous_copy
from harness.normals import FLOATS
from harness.ops.norm import norm_call


@pytest.fixture(params=["rms_norm", "add_rms_norm", "layer_norm"])
def name(request):
    return request.param


def assert_rounded_once(call):
    """Far stricter than twice plain PyTorch's error, which rounds at every step."""
    results = call.run()
    exact = call.map(torch.Tensor.double)
    if "summed" in results:
        x, residual = call.tensors["x"], call.tensors["residual"]
        assert torch.equal(results["summed"], (x.float() + residual.float()).to(residual.dtype))
        exact = exact.with_tensors(x=results["summed"].double(), residual=torch.zeros_like(residual).double())
    for key, truth in exact.with_options(out_dtype=None).run(call.reference).items():
        rounding = relative_error(truth.to(results[key].dtype), truth)
        assert relative_error(results[key], truth) <= 1.02 * rounding + 2e-6, key


@pytest.mark.parametrize("width", [3, 7, 64, 128, 1000, 2560, 5120, 20001, 65536, 200000])
def test_every_kind_of_width(name, device, dtype, width):
    assert_rounded_once(norm_call(name, device, dtype, rows=(2 + 4000 // width,), width=width))


@pytest.mark.parametrize(("rows", "width"), [(50000, 128), (1500, 4096), (700, 16384), (100, 65536), (50, 140000)])
def test_many_rows_for_each_block(name, gpu, rows, width):
    assert_rounded_once(norm_call(name, gpu, rows=(rows,), width=width, dtypes={"weight": torch.float32}))


def test_width_one(device):
    x = torch.tensor([[3.0], [-0.5]], device=device, requires_grad=True)
    weight, bias = torch.tensor([[2.0], [7.0]], device=device)
    torch.testing.assert_close(arcweld.rms_norm(x, weight, 0.0), 2 * x.sign())
    out = arcweld.layer_norm(x, weight, bias)
    assert out.tolist() == [[7], [7]]
    assert not torch.autograd.grad(out.sum(), x)[0].any()


def test_width_zero(name, device):
    results = norm_call(name, device, width=0).run()
    assert (results["x"].shape, results["weight"].shape) == ((3, 5, 0), (0,))


def test_every_mix_of_dtypes(name, device):
    for x, parameter, other, out in product(FLOATS, repeat=4):
        dtypes = {"weight": parameter, "bias": other, "residual": other}
        call = norm_call(name, device, x, dtypes=dtypes, out_dtype=out)
        results = call.run()
        assert results["normed" if name == "add_rms_norm" else "output"].dtype == out
        assert all(results[key].dtype == tensor.dtype for key, tensor in call.tensors.items())
        assert_rounded_once(call)


def test_without_parameters(name, device, dtype):
    call = norm_call(name, device, dtype)
    for absent in ({"weight"}, {"bias"}, {"weight", "bias"}):
        tensors = {key: tensor for key, tensor in call.tensors.items() if key not in absent}
        for zero_centered in (False, True):
            lean = replace(call, tensors=tensors, differentiable=tuple(tensors))
            assert_rounded_once(lean.with_options(zero_centered=zero_centered))


@pytest.mark.parametrize("scale", [0.0, 1e-4])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_weights_at_and_near_zero(name, device, scale, zero_centered):
    """In bf16, 1 + 1e-4 is 1. And nothing could be recovered from an output that a weight of 0 has erased."""
    call = norm_call(name, device, zero_centered=zero_centered, out_dtype=torch.float32)
    assert_rounded_once(call.with_tensors(weight=scale * call.tensors["weight"]))


@pytest.mark.parametrize("width", [24, 1001, 4096, 40000])
def test_a_mean_that_dwarfs_the_deviation(device, width):
    call = norm_call("layer_norm", device, torch.float32, width=width)
    assert_rounded_once(call.with_tensors(x=call.tensors["x"] + 1e5))


def test_one_huge_column(name, device):
    call = norm_call(name, device, torch.float32, width=4096)
    call.tensors["x"][..., 0] = 1e4
    assert_accurate(call)


def test_constant_rows(device):
    x = torch.tensor([[0.0], [1234.5], [-1e-3]], device=device).expand(3, 1000)
    assert arcweld.layer_norm(x).abs().max() < 1e-6
    assert not arcweld.rms_norm(x)[0].any()


def test_a_bad_row_spoils_no_other(name, device):
    call = norm_call(name, device, rows=(40,), width=64)
    expected = call.run()
    call.tensors["x"][7, 3] = torch.nan
    others = torch.arange(40, device=device) != 7
    results = call.run()
    assert results["x"][7].isnan().all()
    for key in results.keys() - {"weight", "bias"}:
        assert torch.equal(results[key][others], expected[key][others])


def test_eps_may_be_zero(name, device):
    assert_rounded_once(norm_call(name, device, torch.float32, eps=0.0))


def test_agrees_with_pytorch(device, dtype):
    def rms_norm(x, weight):
        return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6).to(dtype)

    def layer_norm(x, weight, bias):
        return functional.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float()).to(dtype)

    for function in (rms_norm, layer_norm):
        call = norm_call(function.__name__, device, dtype, width=768)
        torch.testing.assert_close(call.run(), call.run(function))


@pytest.mark.parametrize("width", [128, 1001, 4096, 40000])
def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(name, device, width):
    call = norm_call(name, device, rows=(19,), width=width)
    together = call.run()
    by_row = {key: tensor for key, tensor in call.inputs().items() if tensor.ndim == 2}
    alone = call.with_inputs(**{key: tensor[11:12] for key, tensor in by_row.items()}).run()
    for key in together.keys() - {"weight", "bias"}:
        assert torch.equal(alone[key], together[key][11:12])
    assert_same_bits(call.map(LAYOUTS["odd start"]).run(), together)


def test_heads_of_a_packed_projection(name, device):
    call = norm_call(name, device, rows=(2, 9, 12), width=128)
    for view in (lambda heads: heads[:, :, 4:10], lambda heads: heads.transpose(1, 2)):
        heads = call.with_inputs(**{key: view(tensor) for key, tensor in call.inputs().items() if tensor.ndim > 1})
        assert_same_bits(heads.run(), heads.map(contiguous_copy).run())


def test_parameter_gradients_are_summed_in_fp32(device):
    """A bf16 total would stick at 256."""
    x = torch.tensor([1.0, -1.0], dtype=torch.bfloat16, device=device).repeat(4096, 4)
    weight, bias = (torch.ones_like(x[0], requires_grad=True) for _ in range(2))
    arcweld.layer_norm(x, weight, bias).backward(torch.ones_like(x))
    assert (weight.grad.tolist(), bias.grad.tolist()) == ([4096, -4096] * 4, [4096] * 8)


@pytest.mark.parametrize("norm", [arcweld.rms_norm, arcweld.layer_norm])
def test_a_skip_connection_gets_the_untouched_gradient(device, norm):
    x, skip, dy = torch.randn(3, 6, 64, device=device, generator=torch.Generator(device).manual_seed(0))
    kept = dy.clone()
    gradients = torch.autograd.grad(skip.requires_grad_() + norm(x.requires_grad_()), (x, skip), dy)
    assert torch.equal(gradients[1], kept)


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32])
def test_a_gradient_through_one_output_alone(device, residual_dtype):
    call = norm_call("add_rms_norm", device, dtypes={"residual": residual_dtype})
    upstream = call.upstream["summed"]
    results = replace(call, upstream={"summed": upstream}, differentiable=("x", "residual")).run()
    assert torch.equal(results["x"], upstream.bfloat16())
    assert torch.equal(results["residual"], upstream)
    assert_rounded_once(replace(call, upstream={"normed": call.upstream["normed"]}))


def test_both_terms_accumulate_gradients_of_their_own(device):
    call = norm_call("add_rms_norm", device, torch.float32)
    leaves, once = call.leaves(), call.run()
    for _ in range(2):
        torch.autograd.backward(list(call.function(**leaves).values()), list(call.upstream.values()))
    assert all(torch.equal(leaf.grad, 2 * once[key]) for key, leaf in leaves.items())


def test_autocast_changes_no_dtype(device):
    x, residual = torch.ones(2, 8, dtype=torch.float16, device=device), torch.ones(2, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = [*arcweld.add_rms_norm(x, residual, residual[0]), arcweld.layer_norm(x, residual[0])]
    assert [output.dtype for output in outputs] == [torch.float16, torch.float32, torch.float16]


def test_the_thread_count_changes_no_bit(name):
    call = norm_call(name, torch.device("cpu"), torch.float32, rows=(300,), width=500)
    assert_same_bits(run_on_threads(call, 3), run_on_threads(call, 1))
