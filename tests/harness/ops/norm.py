from functools import partial

import torch

import arcweld
from harness.calls import Call, Op
from harness.normals import Normals


def _named(function):
    return lambda **arguments: dict(zip(("normed", "summed"), function(**arguments), strict=True))


def norm_call(
    name, device, dtype=torch.bfloat16, *, rows=(3, 5), width=200, seed=0, dtypes=None, gated=False, **options
):
    """Rows with means and scales of their own. `dtypes` has, by name, those of the tensors that differ from `dtype`."""
    normal = Normals(device, dtype, seed)
    dtypes = dtypes or {}
    x = normal(*rows, width).add_(normal(*rows, 1)).mul_(normal(*rows, 1).abs_().add_(0.5))
    tensors = {"x": x, "weight": normal(width, dtype=dtypes.get("weight", dtype))}
    upstream = normal(*rows, width, dtype=options.get("out_dtype") or dtype)
    functions = getattr(arcweld, name), getattr(arcweld.reference, name)
    if gated:
        tensors["gate"] = 2 * normal(*rows, width, dtype=dtypes.get("gate", dtype))
    if name == "layer_norm":
        tensors["bias"] = normal(width, dtype=dtypes.get("bias", dtype))
    if name == "add_rms_norm":
        like_residual = partial(normal, *rows, width, dtype=dtypes.get("residual", dtype))
        tensors["residual"] = like_residual()
        upstream = {"normed": upstream, "summed": like_residual()}
        functions = map(_named, functions)
    return Call(*functions, tensors, tuple(tensors), upstream, options)


def _op(name, **options):
    return Op(
        f"gated_{name}" if options.get("gated") else name,
        partial(norm_call, name, **options),
        row_arguments=("x", "residual", "gate"),
        is_for_training=True,
        tile_edges={"rows": (32, 82), "width": (32, 512, 8192, 16384)},
        size_steps={"width": (1, 8)},
        huge={"rows": (2**19 + 1,), "width": 4096},
        any_leading_dimensions=True,
        results_not_by_row=("weight", "bias"),
    )


OPS = [_op("rms_norm"), _op("rms_norm", gated=True), _op("add_rms_norm", zero_centered=True), _op("layer_norm")]
