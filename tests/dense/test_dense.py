"""The dense layers' results, on every back end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import arcweld
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import assert_same_bits, outputs_by_name, relative_error
from harness.guards import run_on_poisoned_memory
from harness.layouts import LAYOUTS
from harness.ops import dense

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def check(call):
    assert_accurate_among_neighbours(call, run_on_poisoned_memory(call))


def test_has_every_option(feature, device, dtype):
    _, make = feature
    check(make(device, dtype))


def test_inference_has_the_bits_of_training(full_call, device):
    call = full_call(device)
    inferred, trained = replace(call, differentiable=()).run(), call.run()
    assert_same_bits(inferred, {name: trained[name] for name in inferred})


@pytest.mark.parametrize("merged", [False, True])
def test_an_mlp_may_change_the_width(device, merged):
    check(dense.full_mlp_call(device, width=104, residual=True, merged=merged))


@pytest.mark.parametrize("layout", ["odd start", "odd row stride"])
def test_takes_one_misaligned_row(full_call, device, layout):
    """PyTorch calls a single row contiguous, whatever its stride."""
    call = full_call(device, rows=(1,))
    check(call.with_inputs(**{name: LAYOUTS[layout](t) for name, t in call.inputs().items() if len(t) == 1}))


@pytest.mark.parametrize("rows", [(0,), (2, 0), (0, 5)], ids=str)
def test_zero_rows_give_gradients_of_zero(full_call, device, rows):
    call = full_call(device, rows=rows, dtypes={"lora": torch.float32})
    results = run_on_poisoned_memory(call)
    assert {name: results[name].shape for name in call.differentiable} == {
        name: call.tensors[name].shape for name in call.differentiable
    }
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("size", ["depth", "width"])
def test_linear_takes_an_empty_weight(device, size):
    check(dense.full_linear_call(device, **{size: 0}))


def test_weights_of_several_dtypes_get_their_own_under_autocast(device):
    call = dense.full_attention_call(device)
    mixed = call.with_tensors(k_weight=call.tensors["k_weight"].float(), v_bias=call.tensors["v_bias"].float())
    with torch.autocast(device.type, torch.bfloat16):
        results, expected = mixed.run(), call.run()
    for name in ("q_weight", "k_weight", "v_weight", "q_bias", "k_bias", "v_bias"):
        assert results[name].dtype == mixed.tensors[name].dtype
        assert relative_error(results[name], expected[name]) < torch.finfo(torch.bfloat16).eps
    assert not torch.equal(results["k_weight"], results["k_weight"].bfloat16().float())


def test_a_nan_stays_in_its_row(full_call, device):
    call = replace(full_call(device, rows=(70,)), differentiable=())
    expected = call.run()
    call.tensors["x"][65, 3] = torch.nan
    for name, result in call.run().items():
        expected[name][65] = torch.nan
        torch.testing.assert_close(result, expected[name], rtol=0, atol=0, equal_nan=True)


def test_a_weight_that_changed_is_seen(full_call, device):
    call, other = full_call(device), full_call(device, seed=1)
    call.run()
    for name, tensor in call.inputs().items():
        tensor.data.copy_(other.inputs()[name])
    assert_same_bits(call.run(), other.run())


@HALVES
@pytest.mark.parametrize("x_is_fp32", [False, True], ids=["x in 16 bits", "x in fp32"])
def test_fp32_parameters_under_autocast_get_unrounded_gradients(full_call, device, half, x_is_fp32):
    call = full_call(device, torch.float32)
    if not x_is_fp32:
        call = call.with_tensors(x=call.tensors["x"].to(half))
    with torch.autocast(device.type, half):
        results = call.run()
        assert_accurate_among_neighbours(call, results)
    for name in dense.parameters_of(call):
        assert results[name].dtype == torch.float32, name
        assert (results[name] != results[name].to(half)).float().mean() > 0.8, name


@HALVES
def test_autocast_rounds_only_the_operands(device, half):
    call = dense.linear_call(device, half, bias=True).map(torch.Tensor.float)
    with torch.autocast(device.type, half):
        results = call.run()
    truth = call.truth()
    assert results["output"].dtype == half
    assert max(relative_error(results[name], truth[name]) for name in ("weight", "bias")) < 1e-5


def test_a_block_passes_its_residual_on(device, dtype):
    """`v` stands for attention."""

    def block(library):
        def run(x, cos, sin, norm, q_weight, k_weight, v_weight, out_weight):
            options = {"head_dim": 64, "norm": arcweld.Norm(norm, 1e-6), "return_residual": True}
            q, k, v, residual = library.attention_inputs(x, q_weight, k_weight, v_weight, cos, sin, **options)
            return library.linear((q * k + v).flatten(-2), out_weight, residual=residual)

        return run

    call = dense.attention_call(device, dtype, depth=64, heads=1, norms=("norm",), returns_x=True)
    call = call.with_tensors(out_weight=call.tensors["q_weight"].flip(0))
    functions = {"function": block(arcweld), "reference": block(arcweld.reference)}
    check(replace(call, **functions, options={}, upstream=call.upstream["stream"]))


@pytest.mark.parametrize("make", [dense.full_mlp_call, partial(dense.full_attention_call, returns_x=True)])
def test_the_two_gradients_of_x_add_up_in_a_traced_graph_too(make):
    call = make("cpu")
    torch.compiler.reset()
    assert_accurate_among_neighbours(call, call.run(torch.compile(call.function, backend="aot_eager", fullgraph=True)))


def test_results_may_be_written_in_place(full_call, device):
    def doubled(**arguments):
        return {name: output.mul_(2) for name, output in outputs_by_name(call.function(**arguments)).items()}

    call = full_call(device)
    assert_same_bits(call.run(doubled), {name: 2 * result for name, result in call.run().items()})


@pytest.mark.parametrize("position", [-1, 50, 2**40])
def test_a_bad_position_raises_where_it_can(device, position):
    call = dense.full_attention_call(device, table_rows=50)
    call.tensors["positions"][1, 2] = position
    with arcweld.checked(), pytest.raises(IndexError, match=f"positions must be in .* but is {position} for token 27"):
        call.forward()


@pytest.mark.parametrize("length", [25, pytest.param(2734, marks=pytest.mark.unsanitized)])
def test_a_bad_position_spoils_only_its_own_queries_and_keys(gpu, length):
    call = dense.full_attention_call(gpu, rows=(3, length), heads=7, kv_heads=4, pairs=16, table_rows=50)
    positions, is_bad = call.tensors["positions"], torch.zeros(3, length, dtype=torch.bool, device=gpu)
    is_bad[1, 2:5] = True
    bad = positions.masked_scatter(is_bad, torch.tensor([-1, 50, 2**40], device=gpu))
    results = call.with_tensors(positions=bad).run()

    is_bad = is_bad[..., None, None]
    expected = call.with_inputs(
        **{f"upstream_{name}": call.upstream[name].masked_fill(is_bad, 0) for name in "qk"}
    ).run()
    expected |= {name: expected[name].masked_fill(is_bad, torch.nan) for name in "qk"}
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [8195, 8449, 11_528])
def test_no_token_is_missing_from_a_parameters_gradient(gpu, rows):
    """Just past a multiple of 64 terms, cuBLAS may drop the last. Only those have a gradient here."""
    x, upstream = torch.ones(rows, 784, device=gpu), torch.zeros(rows, 64, device=gpu)
    upstream[-1] = 1
    for dtype in (torch.bfloat16, torch.float32):
        shapes = (64, 784), (16, 784), (64, 16)
        weight, a, b = (torch.ones(shape, device=gpu, dtype=dtype, requires_grad=True) for shape in shapes)
        with torch.autocast("cuda", torch.bfloat16):
            arcweld.linear(x, weight, lora=arcweld.Lora(a, b, 1.0)).backward(upstream.bfloat16())
        assert [each.grad.unique().tolist() for each in (weight, a, b)] == [[1], [64], [784]]
