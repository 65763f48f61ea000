import math
from functools import partial

import torch
from torch.nn import functional

import arcweld
from arcweld import reference
from harness.calls import Call, Op, assert_exact


def by_name(function):
    def call(**arguments):
        packed, scales = function(**arguments)
        return {"packed": packed, "scales": scales}

    return call


def quantize_call(name, inputs, device, dtype=torch.bfloat16, *, rows=(3, 50), cols=208, seed=0, rounding="nearest"):
    generator = torch.Generator(device).manual_seed(seed)
    dtype = dtype if rounding == "nearest" else torch.bfloat16
    tensors = {
        key: torch.randn((*rows, parts * cols), generator=generator, device=device, dtype=dtype).mul_(2)
        for key, parts in inputs.items()
    }
    if rounding == "nearest":
        tensors["global_scale"] = torch.tensor(3.7 + seed, device=device)
    functions = (by_name(getattr(module, name)) for module in (arcweld, reference))
    return Call(*functions, tensors, options={"rounding": rounding})


split_call = partial(quantize_call, "silu_mul_nvfp4", {"gate": 1, "up": 1})
merged_call = partial(quantize_call, "silu_mul_nvfp4", {"gate": 2})
plain_call = partial(quantize_call, "nvfp4_quantize", {"x": 1})


def dequantize_call(device, dtype=torch.bfloat16, *, rows=(3, 50), cols=208, seed=0, scale_range=(0, 0x7F)):
    generator = torch.Generator(device).manual_seed(seed)
    random_bytes = partial(torch.randint, generator=generator, device=device, dtype=torch.uint8)
    tensors = {
        "packed": random_bytes(256, (*rows, cols // 2)),
        "scales": random_bytes(*scale_range, (arcweld.nvfp4_scale_bytes(math.prod(rows), cols),)),
        "global_scale": torch.tensor(3.7 + seed, device=device),
    }
    return Call(arcweld.nvfp4_dequantize, reference.nvfp4_dequantize, tensors, options={"dtype": dtype})


def assert_exact_given_the_product(call, results):
    """The bytes lie between those of the true product made smaller and larger by a millionth, which seldom differ."""
    gate, up = (
        (call.tensors[key] for key in ("gate", "up")) if "up" in call.tensors else call.tensors["gate"].chunk(2, -1)
    )
    product = functional.silu(gate.double()) * up
    quantize = partial(reference.nvfp4_quantize, global_scale=call.tensors.get("global_scale"))
    low, high = (quantize((product * factor).to(gate.dtype)) for factor in (1 - 1e-6, 1 + 1e-6))
    assert [result.shape for result in results.values()] == [bound.shape for bound in low]
    assert ((low[1] <= results["scales"]) & (results["scales"] <= high[1])).all()

    # Codes are comparable only under the same scale.
    magnitude = partial(reference.nvfp4_dequantize, torch.full_like(low[0], 0x22))
    is_settled = magnitude(low[1]) == magnitude(high[1])
    assert (~is_settled).sum() <= 32 + is_settled.numel() / 1000
    least, ours, most = (
        torch.stack([packed % 16, packed // 16], -1).flatten(-2)[is_settled]
        for packed in (low[0], results["packed"], high[0])
    )
    assert ((least <= ours) & (ours <= most)).all()


nvfp4_op = partial(
    Op,
    tile_edges={"rows": (32, 64, 96, 128), "cols": (64, 1024)},
    size_steps={"cols": (16,)},
    huge={"rows": (2**19 + 1,), "cols": 4096},
    any_leading_dimensions=True,
    results_not_by_row=("scales",),
    judge=assert_exact,
)

OPS = [
    nvfp4_op("silu_mul_nvfp4", split_call, ("gate", "up"), judge=assert_exact_given_the_product),
    nvfp4_op("silu_mul_nvfp4_merged_flashrt", partial(merged_call, rounding="flashrt"), ("gate",)),
    nvfp4_op("nvfp4_quantize", plain_call, ("x",)),
    # A row run alone reads the first row's scales, so they are all alike there.
    nvfp4_op(
        "nvfp4_dequantize",
        dequantize_call,
        ("packed",),
        huge={"rows": (2**19 + 1,), "cols": 8192, "scale_range": (0x41, 0x42)},
    ),
]
