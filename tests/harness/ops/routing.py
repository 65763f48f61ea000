"""Each call makes its own plan. The harness wants all tensors by token, so the T * k rows are shaped like the slots."""

from functools import partial

import torch

import arcweld
from harness.calls import Call, Op
from harness.normals import Normals


def random_ids(shape, experts, generator, *, skipped=0.2, dtype=torch.int64):
    """Expert 1 gets nothing. The skipped slots have ids on both sides of the range."""
    ids = torch.randint(experts, shape, generator=generator, device=generator.device, dtype=dtype)
    draw = torch.rand(shape, generator=generator, device=generator.device)
    ids = ids.masked_fill(ids == 1, 0)
    return torch.where(draw < skipped / 2, -1 - ids, torch.where(draw < skipped, experts + ids, ids))


def _dispatch(library, x, expert_ids, num_experts):
    plan = library.moe_plan(expert_ids, num_experts)
    output = library.moe_dispatch(x, plan).view(*expert_ids.shape, x.shape[-1])
    return {"output": output, "rows": plan.rows, "begins": plan.begins, "ends": plan.ends}


def _combine(library, y, weights, expert_ids, num_experts):
    return library.moe_combine(y.flatten(0, -2), weights, library.moe_plan(expert_ids, num_experts))


def _call(function, device, dtype=torch.bfloat16, *, rows=(3, 5), k=3, width=72, experts=5, skipped=0.2, seed=0):
    normals = Normals(device, dtype, seed)
    normal = partial(normals, *rows)
    if function is _dispatch:
        floats, upstream, id_dtype = {"x": normal(width)}, normal(k, width), torch.int64
    else:
        floats, upstream, id_dtype = {"y": normal(k, width), "weights": normal(k)}, normal(width), torch.int32
    ids = random_ids((*rows, k), experts, normals.generator, skipped=skipped, dtype=id_dtype)
    functions = partial(function, arcweld), partial(function, arcweld.reference)
    return Call(*functions, floats | {"expert_ids": ids}, tuple(floats), upstream, {"num_experts": experts})


dispatch_call = partial(_call, _dispatch)
combine_call = partial(_call, _combine)

_op = partial(
    Op,
    tile_edges={"rows": (11, 171, 341), "k": (2, 4, 8), "width": (8, 512, 4096), "experts": (2, 128, 512, 1024)},
    size_steps={"width": (1, 8)},
    # With one expert, the last token has the last rows whether or not it is alone.
    huge={"rows": (2**19 + 1,), "k": 2, "width": 4096, "experts": 1, "skipped": 0},
    any_leading_dimensions=True,
    is_for_training=True,
)
OPS = [
    _op(
        "moe_dispatch",
        dispatch_call,
        row_arguments=("x", "expert_ids"),
        results_not_by_row=("rows", "begins", "ends"),
    ),
    _op("moe_combine", combine_call, row_arguments=("y", "weights", "expert_ids")),
]
