"""What the NVFP4 ops refuse, and how they behave as PyTorch ops."""

import pytest
import torch

import arcweld
from arcweld.compat import flashrt


def good_arguments(device):
    gate = torch.ones(3, 32, dtype=torch.bfloat16, device=device)
    return {
        "gate": gate,
        "up": gate.clone(),
        "global_scale": torch.ones((), device=device),
        "rounding": "nearest",
        "packed": gate.new_full((3, 16), 0xAA, dtype=torch.uint8),
        "scales": gate.new_full((512,), 0xAA, dtype=torch.uint8),
    }


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 4)[4:].view(tensor.shape)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("gate", torch.Tensor.tolist, TypeError, "gate must be a tensor, but is list"),
        ("gate", torch.Tensor.double, TypeError, "gate must be bfloat16, float16 or float32.* but is float64"),
        ("gate", torch.Tensor.int, TypeError, "gate must be bfloat16 or float16 or float32, but is int32"),
        ("gate", lambda t: t[0, 0], ValueError, r"gate must have shape \[..., cols\], but has shape \[\]"),
        ("up", lambda t: 1.5, TypeError, "up must be a tensor or None, but is float"),
        ("up", torch.Tensor.half, TypeError, "up must be bfloat16 like gate, but is float16"),
        ("up", lambda t: t[:2], ValueError, r"up must have shape .* as in gate, but has shape \[2, 32\]"),
        ("up", lambda t: None, ValueError, r"packed must have shape \[..., 8\].* but has shape \[3, 16\]"),
        ("global_scale", lambda t: 2.0, TypeError, "global_scale must be a tensor or None, but is float"),
        ("global_scale", torch.Tensor.half, TypeError, "global_scale must be float32, but is float16"),
        ("global_scale", lambda t: t.repeat(2), ValueError, r"global_scale must have one element, .* shape \[2\]"),
        ("rounding", lambda _: "up", ValueError, "rounding must be 'nearest' or 'flashrt', but is 'up'"),
        ("rounding", lambda _: None, TypeError, "rounding must be a string, but is NoneType"),
        ("rounding", lambda _: "flashrt", ValueError, "global_scale must be left out for flashrt rounding"),
        ("packed", torch.Tensor.int, TypeError, "packed must be uint8, but is int32"),
        ("packed", lambda t: t[:2], ValueError, r"packed must have shape .* but has shape \[2, 16\]"),
        ("packed", strided, ValueError, "packed must be contiguous"),
        ("packed", shifted, ValueError, "packed must be aligned to 8 bytes"),
        ("scales", lambda t: t[:511], ValueError, "scales must hold at least 512 bytes for 3 rows .* but holds 511"),
        ("scales", lambda t: t.view(128, 4), ValueError, r"scales must have shape \[bytes\]"),
        ("scales", strided, ValueError, "scales must be contiguous"),
        ("scales", shifted, ValueError, "scales must be aligned to 16 bytes"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(device, name, change, error, message):
    good = good_arguments(device)
    with pytest.raises(error, match=f"silu_mul_nvfp4: {message}"):
        arcweld.silu_mul_nvfp4(**good | {name: change(good[name])})
    assert all((good[output] == 0xAA).all() for output in ("packed", "scales"))


@pytest.mark.parametrize("name", ["up", "global_scale", "packed", "scales"])
def test_tensors_share_a_device(gpu, name):
    good = good_arguments(gpu)
    with pytest.raises(ValueError, match=f"{name} must be on cuda:0 like gate, but is on cpu"):
        arcweld.silu_mul_nvfp4(**good | {name: good[name].cpu()})


def test_bad_inputs_are_named_when_outputs_are_left_out():
    with pytest.raises(ValueError, match="x's last dimension must be a multiple of 16, but is 24"):
        arcweld.nvfp4_quantize(torch.ones(2, 24))
    with pytest.raises(ValueError, match="without up, gate's last dimension must be a multiple of 32, but is 48"):
        arcweld.silu_mul_nvfp4(torch.ones(2, 48))
    with pytest.raises(ValueError, match=r"x must have shape \[..., cols\]"):
        arcweld.nvfp4_quantize(torch.ones(()))
    with pytest.raises(TypeError, match="x must be bfloat16 for flashrt rounding, but is float32"):
        arcweld.nvfp4_quantize(torch.ones(2, 16), rounding="flashrt")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 2**30 + 16), "cols must be at most 1073741824"), ((2**29 + 1, 128), "rows must be at most 536870912")],
)
def test_a_size_past_a_limit_is_refused(shape, message):
    nothing = torch.empty(0, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        arcweld.nvfp4_quantize(torch.ones(()).expand(shape), packed=nothing, scales=nothing)


def test_dequantize_names_a_bad_argument():
    packed, scales = arcweld.nvfp4_quantize(torch.ones(129, 16))
    with pytest.raises(ValueError, match="nvfp4_dequantize: scales must hold at least 1024 bytes"):
        arcweld.nvfp4_dequantize(packed, scales[:512])
    with pytest.raises(ValueError, match="packed's last dimension must be a multiple of 8, but is 4"):
        arcweld.nvfp4_dequantize(packed[:, :4], scales)
    with pytest.raises(TypeError, match="packed must be uint8, but is float32"):
        arcweld.nvfp4_dequantize(packed.float(), scales)
    with pytest.raises(TypeError, match="scales must be a tensor, but is NoneType"):
        arcweld.nvfp4_dequantize(packed, None)
    with pytest.raises(TypeError, match=r"dtype must be bfloat16, float16 or float32, but is torch\.float64"):
        arcweld.nvfp4_dequantize(packed, scales, dtype=torch.float64)


def test_scale_bytes():
    sizes = [(0, 64), (1, 16), (128, 64), (129, 80)]
    assert [arcweld.nvfp4_scale_bytes(*size) for size in sizes] == [0, 512, 512, 2048]
    for function, size, error, message in [
        (arcweld.nvfp4_scale_bytes, (-1, 16), ValueError, "rows must not be negative, but is -1"),
        (arcweld.nvfp4_scale_bytes, (1, 15), ValueError, "cols must be a multiple of 16"),
        (arcweld.nvfp4_scale_bytes, (1.0, 16), TypeError, "rows must be an integer, but is float"),
        (flashrt.nvfp4_swizzled_scale_bytes, (0, 64), ValueError, "rows must be positive, but is 0"),
        (flashrt.nvfp4_swizzled_scale_bytes, (1, 15), ValueError, "cols must be a multiple of 16"),
    ]:
        with pytest.raises(error, match=message):
            function(*size)


def test_only_the_outputs_get_a_new_version(device):
    arguments = good_arguments(device)
    tensors = {name: value for name, value in arguments.items() if name != "rounding"}
    before = {name: tensor._version for name, tensor in tensors.items()}
    arcweld.silu_mul_nvfp4(**arguments)
    assert {name for name, tensor in tensors.items() if tensor._version > before[name]} == {"packed", "scales"}


def test_takes_parameters_and_runs_in_inference_mode(device):
    x, global_scale = (torch.nn.Parameter(torch.full(shape, 3.0, device=device)) for shape in [(2, 16), (1,)])
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            quantized = arcweld.nvfp4_quantize(x, global_scale=global_scale)
            decoded = arcweld.nvfp4_dequantize(*quantized, global_scale=global_scale)
        assert torch.equal(decoded, x)
        assert not decoded.requires_grad


def test_meta_tensors_give_shapes():
    packed, scales = arcweld.silu_mul_nvfp4(torch.empty(2, 65, 160, device="meta"))
    assert (packed.shape, scales.shape) == ((2, 65, 40), (2048,))
    assert arcweld.nvfp4_dequantize(packed, scales).shape == (2, 65, 80)
