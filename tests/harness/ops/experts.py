"""Each call makes its own plan. `grouped_linear` has one slot for each row, and takes its rows as already sorted."""

from dataclasses import replace
from functools import partial

import torch

import arcweld
from harness.calls import Call, Op
from harness.layouts import stored_transposed
from harness.normals import Normals
from harness.ops.pointwise import SWIGLUS
from harness.ops.routing import random_ids


def _linear(library, x, weight, expert_ids, bias=None):
    plan = library.moe_plan(expert_ids, len(weight))
    return library.grouped_linear(x.flatten(0, -2), weight, plan, bias).unflatten(0, x.shape[:-1])


def linear_call(device, dtype=torch.bfloat16, *, rows=(3, 25), depth=72, width=40, experts=4, skipped=0.2, seed=0):
    normal = Normals(device, dtype, seed)
    floats = {
        "x": normal(*rows, depth),
        "weight": normal(experts, width, depth).div_(max(depth, 1) ** 0.5),
        "bias": normal(experts, width),
    }
    tensors = floats | {"expert_ids": random_ids((*rows, 1), experts, normal.generator, skipped=skipped)}
    functions = partial(_linear, arcweld), partial(_linear, arcweld.reference)
    return Call(*functions, tensors, tuple(floats), normal(*rows, width))


def mlp_call(device, dtype=torch.bfloat16, *, rows=(3, 9), k=3, width=72, inner=40, experts=4, skipped=0.2, seed=0):
    normal = Normals(device, dtype, seed)
    floats = {
        "x": normal(*rows, width),
        "weights": normal(*rows, k).sigmoid_(),
        "gate_up": normal(experts, 2 * inner, width).div_(max(width, 1) ** 0.5),
        "down": normal(experts, width, inner).div_(max(inner, 1) ** 0.5),
    }
    tensors = floats | {"expert_ids": random_ids((*rows, k), experts, normal.generator, skipped=skipped)}
    return Call(arcweld.moe_mlp, arcweld.reference.moe_mlp, tensors, tuple(floats), normal(*rows, width))


def biased_mlp_call(device, dtype=torch.bfloat16, *, seed=0, kind=SWIGLUS["gpt-oss"], interleaved=True, **sizes):
    call = mlp_call(device, dtype, seed=seed, **sizes)
    normal = Normals(device, dtype, seed + 1)
    biases = {f"{name}_bias": normal(*call.tensors[name].shape[:2]) for name in ("gate_up", "down")}
    call = replace(call, differentiable=(*call.differentiable, *biases))
    return call.with_tensors(**biases).with_options(kind=kind, interleaved=interleaved)


def with_transposed_storage(call):
    return stored_transposed(call, "gate_up", "down")


_MLP = Op(
    "moe_mlp",
    mlp_call,
    row_arguments=("x", "expert_ids", "weights"),
    is_for_training=True,
    tile_edges={"rows": (11, 213), "k": (2,), "width": (64, 256), "inner": (64, 128, 1024)},
    size_steps={"width": (1, 8), "inner": (1, 8)},
    huge={"rows": (2**19 + 1,), "k": 1, "width": 4096, "inner": 64, "experts": 1, "skipped": 0},
    any_leading_dimensions=True,
    parameters=("gate_up", "down"),
    layout_picks_kernel=("gate_up", "down"),
    results_not_by_row=("gate_up", "down"),
)
OPS = [
    Op(
        "grouped_linear",
        linear_call,
        row_arguments=("x", "expert_ids"),
        is_for_training=True,
        tile_edges={"rows": (32, 640), "depth": (64, 1024), "width": (64, 128, 256), "experts": (256,)},
        size_steps={"depth": (1, 8), "width": (1, 8)},
        huge={"rows": (2**19 + 1,), "depth": 4096, "width": 4096, "experts": 1, "skipped": 0},
        parameters=("weight",),
        layout_picks_kernel=("weight",),
        results_not_by_row=("weight", "bias"),
    ),
    _MLP,
    replace(
        _MLP,
        name="moe_mlp_biased",
        make=biased_mlp_call,
        results_not_by_row=("gate_up", "down", "gate_up_bias", "down_bias"),
    ),
]
