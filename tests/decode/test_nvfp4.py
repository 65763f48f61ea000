"""The bytes that the NVFP4 ops write."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from arcweld import reference
from arcweld.compat import flashrt
from harness.calls import assert_exact, assert_same_bits
from harness.ops.nvfp4 import assert_exact_given_the_product, merged_call, plain_call, split_call

ROUNDINGS = pytest.mark.parametrize("rounding", ["nearest", "flashrt"])
TIES = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.125, -0.0]


def block(values, device, dtype=torch.bfloat16):
    return torch.tensor([[*values, *[0] * (16 - len(values))]], dtype=dtype, device=device)


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def assert_same_bytes(actual, expected):
    assert_same_bits(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("rounding", "values", "scale", "first_bytes"),
    [
        ("nearest", TIES, 0x38, "07 22 44 66 88"),
        ("flashrt", TIES, 0x38, "17 32 54 76 08"),
        ("nearest", [6.25], 0x38, "07"),
        ("flashrt", [6.25], 0x39, "07"),
        ("nearest", [1536], 0x78, "07"),
        ("flashrt", [1536], 0x7E, "05"),
        ("flashrt", [1440], 0x77, "07"),
        ("nearest", [-math.inf, 448], 0x7E, "2f"),
        ("flashrt", [-math.inf, 448], 0x7E, "2f"),
    ],
)
def test_known_bytes(device, rounding, values, scale, first_bytes):
    y = block(values, device)
    # SiLU(32) is 32 in fp32.
    fused = arcweld.silu_mul_nvfp4(torch.full_like(y, 32), y / 32, rounding=rounding)
    for packed, scales in (fused, *(ops.nvfp4_quantize(y, rounding=rounding) for ops in (arcweld, reference))):
        assert bytes(packed[0].tolist()) == bytes.fromhex(first_bytes).ljust(8, b"\0")
        assert scales.tolist() == [scale, *[0] * 511]


def test_each_scale_lies_where_the_formula_says(device):
    rows, cols = 261, 144
    scale_bytes = torch.randint(8, 0x7F, (rows, cols // 16), generator=torch.Generator().manual_seed(0)).byte()
    x = 6 * scale_bytes.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
    r, j = torch.arange(rows)[:, None], torch.arange(cols // 16)
    expected = torch.zeros(3 * 3 * 512, dtype=torch.uint8)
    expected[512 * (r // 128 * 3 + j // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + j % 4] = scale_bytes

    packed, scales = arcweld.nvfp4_quantize(x.to(device))
    assert torch.equal(scales.cpu(), expected)
    assert torch.equal(arcweld.nvfp4_dequantize(packed, scales).cpu(), x)


@ROUNDINGS
def test_padding_is_cleared_and_a_larger_buffers_tail_is_not(device, rounding):
    ones = torch.ones(1, 48, dtype=torch.bfloat16, device=device)
    buffer = torch.full((600,), 0x7F, dtype=torch.uint8, device=device)
    _, scales = arcweld.silu_mul_nvfp4(ones, ones, rounding=rounding, scales=buffer)
    assert scales is buffer
    assert scales.tolist() == [0x20] * 3 + [0] * 509 + [0x7F] * 88


@ROUNDINGS
@pytest.mark.parametrize("value", [0, 1e-8])
def test_a_block_of_nearly_nothing_decodes_to_zero(device, rounding, value):
    x = block([value] * 16, device)
    assert not arcweld.nvfp4_dequantize(*arcweld.nvfp4_quantize(x, rounding=rounding)).any()
    assert not arcweld.nvfp4_dequantize(*arcweld.silu_mul_nvfp4(x, x, rounding=rounding)).any()


@ROUNDINGS
@pytest.mark.parametrize("name", ["gate", "up"])
def test_a_nan_marks_its_own_block_only(device, rounding, name):
    call = split_call(device, rows=(16,), cols=48, rounding=rounding)
    expected = call.run()
    expected["packed"][:, 8:16] = 0
    expected["scales"][1:256:16] = 0x7F
    call.tensors[name][:, 16:32].fill_diagonal_(math.nan)
    results = call.run()
    assert_same_bits(results, expected)
    assert arcweld.nvfp4_dequantize(**results).isnan().sum(0).tolist() == [0] * 16 + [16] * 16 + [0] * 16


@pytest.mark.parametrize("up", [1, -3.3, 1e38])
def test_flashrt_on_every_gate(device, up):
    gates = every_value(torch.bfloat16, "cpu")
    gate = torch.zeros(len(gates), 16, dtype=torch.bfloat16)
    gate[:, 5] = gates
    ups = torch.full_like(gate, up)
    assert_same_bytes(
        [each.cpu() for each in arcweld.silu_mul_nvfp4(gate.to(device), ups.to(device), rounding="flashrt")],
        reference.silu_mul_nvfp4(gate, ups, rounding="flashrt"),
    )


def test_flashrt_has_the_last_bit_of_every_silu(device):
    """Four bits hide most errors. So each SiLU is multiplied onto a tie between two codes, and to just below it."""
    gates = every_value(torch.bfloat16, "cpu")
    silu = (gates.float() / (1 + torch.exp(-gates.float()))).bfloat16()
    is_usable = (silu.abs() > 1e-37) & silu.isfinite()
    gate = gates[is_usable, None].repeat(1, 16)
    on_tie = (1.75 / silu[is_usable, None].float()).bfloat16()
    up = (on_tie.view(torch.int16) + torch.arange(-8, 8, dtype=torch.int16)).view(torch.bfloat16)
    gate[:, 0], up[:, 0] = 32, 6 / 32
    assert_same_bytes(
        [each.cpu() for each in arcweld.silu_mul_nvfp4(gate.to(device), up.to(device), rounding="flashrt")],
        reference.silu_mul_nvfp4(gate, up, rounding="flashrt"),
    )


def test_flashrt_on_every_product(device):
    x = every_value(torch.bfloat16, device)[:, None] * torch.linspace(-1, 1, 16, device=device)
    assert_exact(call := plain_call(device, rounding="flashrt").with_tensors(x=x.bfloat16()), call.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_nearest_on_every_ordinary_gate(device, dtype):
    gates = every_value(dtype, device)
    gates = gates[(gates > -12) & (gates < 1e4)]
    call = split_call(device, dtype, rows=(len(gates),), cols=16).with_tensors(gate=gates[:, None].repeat(1, 16))
    assert_exact_given_the_product(call, call.run())


@pytest.mark.unsanitized
@given(exponent=st.integers(-99, 99), seed=st.integers(0, 1000))
def test_is_exact_under_any_global_scale(device, exponent, seed):
    call = plain_call(device, torch.float32, rows=(40,), cols=64, seed=seed)
    call.tensors["global_scale"].fill_(2.0**exponent * (1 + seed / 2000))
    call.tensors["x"].mul_(torch.logspace(-15, 15, 40, base=2, device=device)[:, None] * 2.0**-exponent)
    assert_exact(call, call.run())


@pytest.mark.parametrize("value", [0, -1, 1e-31, 1e31, math.inf, math.nan])
def test_a_global_scale_out_of_range_shows_as_nan(device, value):
    x, global_scale = block([], device), torch.tensor([float(value)], device=device)
    packed, scales = arcweld.nvfp4_quantize(x, global_scale=global_scale)
    assert not packed.any()
    assert scales.tolist() == [0x7F, *[0] * 511]
    assert arcweld.nvfp4_dequantize(*arcweld.nvfp4_quantize(x), global_scale=global_scale).isnan().all()


@pytest.mark.parametrize("global_scale", [1, 0.37, 1e-30, 1e30])
def test_decodes_every_nibble_under_every_scale(device, dtype, global_scale):
    packed = torch.arange(256, device=device).byte().repeat(128, 1)
    scales = torch.arange(256, device=device).byte().repeat_interleave(16).view(256, 16).T.flatten()
    for shift in range(0, 256, 37):
        arguments = {"global_scale": torch.tensor(float(global_scale), device=device), "dtype": dtype}
        ours, plain = (ops.nvfp4_dequantize(packed, scales.roll(shift), **arguments) for ops in (arcweld, reference))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


def test_a_round_trip_is_within_a_sixth_of_each_blocks_largest(device, dtype):
    x = plain_call(device, dtype).tensors["x"]
    global_scale = 448 * 6 / x.abs().max().float()
    decoded = arcweld.nvfp4_dequantize(*arcweld.nvfp4_quantize(x, global_scale=global_scale), global_scale=global_scale)
    error, largest = (each.abs().unflatten(-1, (-1, 16)).amax(-1) for each in (decoded - x, x.float()))
    # The scale's own rounding adds up to a sixteenth.
    assert (error <= largest / 6 * (1 + 1 / 16)).all()


@ROUNDINGS
def test_merged_split_and_lone_rows_agree(device, dtype, rounding):
    call = merged_call(device, dtype, rows=(133,), rounding=rounding)
    merged = call.run()
    gate, up = (half.contiguous() for half in call.tensors["gate"].chunk(2, -1))
    assert_same_bits(call.with_tensors(gate=gate, up=up).run(), merged)
    alone = call.with_tensors(gate=gate[-1:], up=up[-1:]).run()
    assert torch.equal(arcweld.nvfp4_dequantize(**alone), arcweld.nvfp4_dequantize(**merged)[-1:])


def test_leading_dimensions_that_dont_merge(device):
    call = split_call(device, rows=(5, 30))
    sliced = call.with_tensors(**{name: call.tensors[name][:, 1:] for name in ("gate", "up")})
    assert_same_bits(sliced.run(), sliced.map(torch.Tensor.contiguous).run())


def test_zero_columns(device):
    packed, scales = arcweld.silu_mul_nvfp4(torch.empty(3, 0, device=device))
    assert (packed.shape, scales.shape, arcweld.nvfp4_dequantize(packed, scales).shape) == ((3, 0), (0,), (3, 0))


@pytest.mark.huge
def test_scales_reach_past_2_to_the_31_bytes(gpu):
    rows = 2**29 + 130
    packed, scales = arcweld.nvfp4_quantize(block([6], gpu).expand(rows, 16))
    assert packed[-1].tolist() == [7, *[0] * 7]
    assert torch.equal(scales[-1024:], reference.nvfp4_quantize(block([6], gpu).expand(130, 16))[1])


def test_flashrts_signatures(device):
    merged = merged_call(device, rows=(33,), cols=128).tensors["gate"]
    expected = reference.silu_mul_nvfp4(merged, rounding="flashrt")
    for function, inputs in [
        (flashrt.silu_mul_quant_nvfp4_swizzled_bf16, merged.chunk(2, -1)),
        (flashrt.silu_mul_merged_quant_nvfp4_swizzled_bf16, [merged]),
    ]:
        assert_same_bytes(function(*inputs), expected)
        packed = torch.full_like(expected[0], 0xAA)
        scales = packed.new_full((flashrt.nvfp4_swizzled_scale_bytes(33, 128),), 0xAA)
        function(*inputs, packed=packed, scales=scales)
        assert_same_bytes((packed, scales), expected)
