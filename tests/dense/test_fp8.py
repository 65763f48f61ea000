"""`precision="fp8"`: each promise of docs/fp8.md."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld._dense import fp8 as products
from arcweld._dense import mlp
from arcweld._dense.quantize import Fp8, quantize, quantize_columns, quantize_normed, transpose
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import assert_same_bits, relative_error
from harness.guards import run_on_poisoned_memory
from harness.ops import dense, fp8
from harness.ops.pointwise import SWIGLUS
from harness.sweep.layer import ACTIVATIONS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CALLS = {"linear": fp8.linear_call, "mlp": fp8.mlp_call, "bare mlp": fp8.bare_mlp_call, "attention": fp8.attention_call}


def test_every_option(feature, device):
    op, make = feature
    call = fp8.in_fp8(make(device, **fp8.SIZES[op]))
    if any(size % 16 for name, each in call.tensors.items() if name.endswith("weight") for size in each.shape):
        with pytest.raises(ValueError, match="multiples of 16"):
            call.forward()
    else:
        assert_accurate_among_neighbours(call, run_on_poisoned_memory(call))


def test_heads_that_the_epilogue_does_not_take(device, dtype):
    call = fp8.attention_call(device, dtype, head_dim=48)
    assert_accurate_among_neighbours(call, run_on_poisoned_memory(call))


@pytest.mark.parametrize("rank", [0, 72])
@pytest.mark.parametrize("rows", [1, 130, 300])
def test_a_layer_has_the_references_arithmetic(device, dtype, rows, rank):
    """The two differ by 16-bit roundings and the tensor cores' sums. Quantisation's own error is 0.037."""
    call = fp8.linear_call(device, dtype, rows=(rows,), depth=400, width=272, rank=rank)
    expected = call.run(call.reference)
    for name, result in call.run().items():
        assert relative_error(result, expected[name].double()) < 0.008, name


LARGE = {
    "linear": partial(fp8.linear_call, depth=2320, width=2064),
    "mlp": partial(fp8.mlp_call, depth=784, inner=2064),
    "bare mlp": partial(fp8.bare_mlp_call, depth=784, inner=2064),
    "attention": partial(fp8.attention_call, depth=784, heads=9, kv_heads=3, head_dim=128),
}


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_several_tiles_for_each_block(gpu, name, dtype):
    call = LARGE[name](gpu, dtype, rows=(8195,))
    assert_accurate_among_neighbours(call, run_on_poisoned_memory(call), each_element=True)


def quantized_every_way(x, factors):
    rows, cols = x.shape
    alone, beside, length = Fp8.empty(rows, cols, x.device), Fp8.empty(rows, cols, x.device), (rows + 31) // 16 * 16
    blocks, joined = [each for each in x.tensor_split([16, 160]) if len(each)], Fp8.empty(rows, cols, x.device)
    quantize([x], alone)
    quantize(blocks, joined)
    columns = quantize_columns([x], length, factors, beside)
    stacked = quantize_columns(blocks, length)
    transposed = [transpose(source, alone.scales, length) for source in (x, alone.values)]
    return dict(enumerate(each.cpu() for each in (*alone, *joined, *beside, *columns, *stacked, *transposed)))


@pytest.mark.parametrize("shape", [(1, 16), (129, 144), (300, 2064), (3, 16_400)], ids=str)
def test_the_kernels_quantise_as_the_cpu_does(gpu, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(2).exp()).to(dtype)
    x[1:2], x[:, 3] = 0, 0
    factors = torch.rand(len(x), generator=generator)
    assert_same_bits(quantized_every_way(x.to(gpu), factors.to(gpu)), quantized_every_way(x, factors))


@pytest.mark.parametrize("width", [16, 2064, 16_384, 16_400])
@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (FP32, FP32, BF16), (FP16, None, FP16)], ids=str)
def test_the_norm_quantises_its_own_result(device, dtypes, width):
    (x_dtype, weight_dtype, dtype), generator = dtypes, torch.Generator().manual_seed(0)
    x, weight = torch.randn(5, width, generator=generator).to(device, x_dtype), torch.randn(width, generator=generator)
    weight = weight_dtype and weight.to(device, weight_dtype)
    norm = {"weight": weight, "eps": 0.5, "zero_centered": weight_dtype == FP32}
    normed, results = x.new_empty(x.shape, dtype=dtype), [Fp8.empty(*x.shape, device) for _ in range(3)]
    for out, fills in zip(results, (False, True), strict=False):
        quantize_normed(x, norm, out, normed, fills_normed=fills)
    quantize([normed], results[2])
    for each in results[:2]:
        assert_same_bits(each._asdict(), results[2]._asdict())
    torch.testing.assert_close(normed, arcweld.rms_norm(x, **norm, out_dtype=dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"rows": (1,)},
        {"rows": (128,), "inner": 256, "merged": True},
        {"dtype": FP16, "residual": True, "dtypes": {"residual": FP32}},
        {"dtype": FP32},
        *({"kind": kind} for kind in (*ACTIVATIONS, *SWIGLUS.values())),
    ],
    ids=str,
)
def test_a_bare_mlps_one_backward_has_the_bits_of_the_two(device, monkeypatch, options):
    call = fp8.bare_mlp_call(device, **{"rows": (261,), "inner": 144} | options)
    with mock.patch.object(mlp, "finish_bare_mlp", wraps=mlp.finish_bare_mlp) as spy:
        results = run_on_poisoned_memory(call)
    spy.assert_called_once()
    monkeypatch.setattr(mlp, "are_bare_and_trained", lambda *_: False)
    assert_same_bits(results, call.run())


def with_outliers(step):
    def change(x, upstream):
        x[:, 5::step] *= 100
        upstream[:, 7::step] *= 100

    return change


def with_tiny_gradients(x, upstream):
    upstream *= 1e-7 * torch.logspace(0, -4, len(x))[:, None]


DRAWS = 48
HOSTILE = {
    "normal": lambda x, upstream: None,
    "one outlier channel": with_outliers(1000),
    "outlier channels": with_outliers(50),
    "a huge token": lambda x, upstream: x[3].mul_(1e4),
    "a huge gradient": lambda x, upstream: upstream[3].mul_(1e4),
    "tiny gradients": with_tiny_gradients,
    "tiny gradients with outliers": lambda *both: (with_tiny_gradients(*both), both[1][:, ::50].mul_(1e4)),
}


def scaled_by_maxima(x):
    scales = x.abs().amax(1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).double() * scales


def squared_errors(device, name, seed):
    """For each product, the squared relative error of each row: ours, and with each row scaled by its maximum."""
    generator = torch.Generator().manual_seed(seed)
    x, weight, upstream = (torch.randn(shape, generator=generator) for shape in [(160, 128), (112, 128), (160, 112)])
    HOSTILE[name](x, upstream)
    call = fp8.in_fp8(dense.linear_call("cpu")).with_inputs(x=x, weight=weight, upstream_output=upstream)
    call = call.map(lambda tensor: tensor.to(BF16))
    results = call.map(lambda tensor: tensor.to(device)).run()
    x, weight, upstream = (each.double() for each in call.inputs().values())
    errors = {}
    for product, (a, b) in {"output": (x, weight), "x": (upstream, weight.T), "weight": (upstream.T, x.T)}.items():
        truth, both = a @ b.T, torch.stack([results[product].cpu(), scaled_by_maxima(a) @ scaled_by_maxima(b).T])
        errors[product] = (both - truth).square().sum(-1) / truth.square().sum(-1)
    return errors


@pytest.mark.parametrize("name", HOSTILE)
def test_each_row_is_as_accurate_as_with_each_row_scaled_by_its_maximum(device, name):
    """Where one term dominates a row, its error is a single rounding, which may be near 0 by luck in either recipe.

    So each row is drawn many times. Its mean may pass the bound by four standard errors, and that of all rows never.
    """
    draws = [squared_errors(device, name, seed) for seed in range(DRAWS)]
    for product in draws[0]:
        ours, plain = torch.stack([each[product] for each in draws], 1)
        excess = ours - 1.2**2 * plain
        assert (excess.mean(0) <= 4 * excess.std(0) / DRAWS**0.5).all(), product
        assert excess.mean() <= 0, product
        assert ours.mean() > 0.01**2, product


def bare_layer(device, dtype=BF16):
    return fp8.linear_call(device, dtype, rows=(20,), bias=False, rank=0, residual=False)


@pytest.mark.parametrize(
    ("name", "zeros"), [("x", "output weight"), ("weight", "output x"), ("upstream_output", "x weight")]
)
def test_zeros_give_zeros(device, dtype, name, zeros):
    call = bare_layer(device, dtype)
    call.inputs()[name].zero_()
    results = call.run()
    assert [each for each in results if not results[each].any()] == zeros.split()
    assert all(each.isfinite().all() for each in results.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_and_stays_in_its_token(device, value):
    for name, by_token in [("x", "output"), ("upstream_output", "x")]:
        call = bare_layer(device)
        call.inputs()[name][3, 5] = value
        results = call.run()
        assert results[by_token].isfinite().all(1).tolist() == [row != 3 for row in range(20)]
        assert not results["weight"].isfinite().all()
    call = bare_layer(device)
    call.tensors["weight"][3, 5] = value
    results = call.run()
    assert not results["output"][:, 3].isfinite().any()
    assert not results["x"][:, 5].isfinite().any()


@pytest.mark.parametrize("op", CALLS)
def test_a_token_has_the_same_bits_alone_and_outside_training(device, op):
    # Off Hopper an adapter's products are PyTorch's, whose bits follow the batch.
    options = {} if arcweld.backend(device) == "hopper" else {"rank": 0} if op == "linear" else {"ranks": None}
    call = CALLS[op](device, rows=(300,), **options)
    together = call.run()
    for rows in (slice(0, 1), slice(131, 132), slice(170, 300)):
        few = call.with_tensors(**{name: each[rows] for name, each in call.tensors.items() if len(each) == 300})
        alone = replace(few, differentiable=()).run()
        assert_same_bits(alone, {name: together[name][rows] for name in alone})


def test_a_weight_that_changed_is_seen(device):
    call = bare_layer(device)
    before = call.forward()
    call.tensors["weight"].data.mul_(2)
    assert torch.equal(call.forward(), 2 * before)


def test_an_fp32_gradient_is_never_rounded_to_16_bits(device):
    call = bare_layer(device, FP32)
    with torch.autocast(device.type, BF16):
        results, expected = call.run(), call.run(call.reference)
    assert (results["output"].dtype, results["weight"].dtype) == (BF16, FP32)
    assert not torch.equal(results["weight"], results["weight"].bfloat16().float())
    assert relative_error(results["weight"], expected["weight"].double()) < 0.008


@pytest.mark.parametrize(
    ("make", "train", "expected"),
    [
        (partial(fp8.linear_call, rank=0), True, 80 + 4),
        (partial(fp8.linear_call, rank=0), False, 0),
        (partial(fp8.mlp_call, ranks=None, norms=()), True, 80 + 4 + 2 * 2 * 48 + 4),
        (partial(fp8.bare_mlp_call, norms=()), True, 80 + 4 + 2 * 2 * 48 + 4),
        (partial(fp8.attention_call, ranks=None, norms=(), pairs=0), True, 80 + 4),
    ],
)
def test_backward_keeps_the_input_in_fp8(device, make, train, expected):
    call, saved = make(device, rows=(1000,)), []
    leaves = (call if train else dense.frozen(call)).leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        call.function(**leaves, **call.options)
    assert sum(each.nbytes for each in saved if len(each) == 1000) == 1000 * expected


def test_what_attention_keeps_is_not_kept_again(device):
    heads = torch.randn(2, 24, 2, 64, device=device, dtype=BF16, requires_grad=True).transpose(1, 2)
    x = scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    weight = torch.randn(32, 128, device=device, dtype=BF16, requires_grad=True)

    def run(x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            out = arcweld.linear(x, weight, precision="fp8")
        return [each for each in saved if each.numel() == x.numel()], *torch.autograd.grad(out, weight, out)

    ((kept,), gradient), ((quantized,), expected) = run(x), run(x.clone())
    assert (kept.data_ptr(), quantized.dtype) == (x.data_ptr(), torch.uint8)
    assert torch.equal(gradient, expected)
    with torch.autograd.graph.save_on_cpu():  # The recomputation gets a copy of `x`, and must still save alike.
        out = checkpoint(partial(arcweld.linear, precision="fp8"), x, weight, use_reentrant=False)
    assert torch.equal(*torch.autograd.grad(out, weight, out), expected)


@pytest.mark.parametrize("op", ["mlp", "bare mlp"])
def test_checkpointing_skips_the_last_product(monkeypatch, op):
    call, widths, real = CALLS[op]("cpu"), [], products.Fp8Product.of
    expected = call.run()
    monkeypatch.setattr(products.Fp8Product, "of", lambda x, args: widths.append(x.shape[-1]) or real(x, args))
    assert_same_bits(call.run(partial(checkpoint, call.function, use_reentrant=False)), expected)
    assert widths == [80, 48, 80]


@pytest.mark.parametrize("op", ["linear", "attention"])
def test_compiles_whole(device, op):
    torch.compiler.reset()
    call = CALLS[op](device)
    assert_same_bits(call.run(torch.compile(call.function, fullgraph=True, backend="aot_eager")), call.run())


def test_bad_arguments_are_named():
    x, fits, odd, none = torch.ones(2, 32), torch.ones(32, 32), torch.ones(24, 32), torch.ones(2, 0)
    with pytest.raises(ValueError, match='linear: precision must be None or "fp8", but is "fp4"'):
        arcweld.linear(x, fits, precision="fp4")
    with pytest.raises(TypeError, match="mlp: precision must be a string or None, but is dtype"):
        arcweld.mlp(x, fits, fits, fits, precision=torch.float8_e4m3fn)
    with pytest.raises(
        ValueError, match=r"sizes of down must be positive multiples of 16, but it has shape \[24, 32\]"
    ):
        arcweld.mlp(x, fits, fits, odd, precision="fp8")
    with pytest.raises(ValueError, match=r"attention_inputs: .* sizes of k must be"):
        arcweld.attention_inputs(x, fits, odd, fits, none, none, head_dim=8, precision="fp8")
