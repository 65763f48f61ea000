"""The dense layers in FP8. The truth isn't quantised, and the error to match is that of the reference's FP8."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

import arcweld
from harness.calls import changed
from harness.ops import dense


def _in_fp8(function):
    return lambda x, *args, **options: function(
        x, *args, **options, precision=None if x.dtype == torch.float64 else "fp8"
    )


_OURS, _REFERENCE = (
    SimpleNamespace(
        linear=_in_fp8(library.linear), mlp=_in_fp8(library.mlp), attention_inputs=_in_fp8(library.attention_inputs)
    )
    for library in (arcweld, arcweld.reference)
)


def in_fp8(call):
    function = call.function.func
    return replace(call, function=partial(function, _OURS), reference=partial(function, _REFERENCE))


SIZES = {"linear": {"depth": 80, "width": 48}, "mlp": {"depth": 80, "inner": 48}, "attention": {"depth": 80}}
linear_call = partial(changed(dense.full_linear_call, in_fp8), **SIZES["linear"])
mlp_call = partial(changed(dense.full_mlp_call, in_fp8), **SIZES["mlp"])
attention_call = partial(changed(dense.full_attention_call, in_fp8), **SIZES["attention"])
bare_mlp_call = partial(mlp_call, biases=(), ranks=None)

# A bare MLP has a backward of its own. In the other only the down layer has an adapter, so the rest keep FP8 inputs.
_MLPS = {"mlp_fp8": partial(mlp_call, ranks={"down": 16}), "bare_mlp_fp8": bare_mlp_call}
OPS = [
    dense.dense_op(
        name,
        changed(partial(make, residual=True), dense.with_constant_residual),
        row_arguments=("x", "residual"),
        tile_edges={"rows": (128,), "depth": (128,), "inner": (128,)},
        size_steps={"depth": (16,), "inner": (16,)},
        huge={"rows": (2**19 + 1,), "depth": 4096, "inner": 64, "residual": "x"},
        any_leading_dimensions=True,
    )
    for name, make in _MLPS.items()
]
