from functools import partial

import torch

import arcweld
from harness.calls import Call, Op
from harness.normals import Normals


def rotary_call(
    device,
    dtype=torch.bfloat16,
    *,
    name="rotary",
    rows=(2, 5),
    heads=3,
    pairs=16,
    rest=8,
    table_rows=None,
    table_dtype=None,
    interleaved=False,
    seed=0,
):
    """Every token has angles of its own, or with `table_rows` a position. The tables don't have unit norm."""
    normal = Normals(device, dtype, seed)
    tensors = {"x": normal(*rows, heads, 2 * pairs + rest)}
    table_shape = (*rows, pairs) if table_rows is None else (table_rows, pairs)
    tensors |= {table: normal(*table_shape, dtype=table_dtype) for table in ("cos", "sin")}
    if table_rows is not None:
        tensors["positions"] = torch.randint(table_rows, rows, generator=normal.generator, device=device)
    roles = {"written": ("x",)} if name == "rotary_" else {"differentiable": ("x",)}
    upstream = None if name == "rotary_" else normal(*tensors["x"].shape)
    functions = getattr(arcweld, name), getattr(arcweld.reference, name)
    return Call(*functions, tensors, upstream=upstream, options={"interleaved": interleaved}, **roles)


_op = partial(
    Op,
    tile_edges={"rows": (32,), "heads": (2, 4), "pairs": (8,), "rest": (16,)},
    size_steps={"pairs": (1, 2), "rest": (1, 2, 8)},
    huge={"rows": (2**19 + 1,), "heads": 32, "pairs": 64, "rest": 0},
)
OPS = [
    _op("rotary", rotary_call, row_arguments=("x", "cos", "sin"), is_for_training=True),
    _op(
        "rotary_",
        partial(rotary_call, name="rotary_", table_rows=7, table_dtype=torch.float32, interleaved=True),
        row_arguments=("x", "positions"),
    ),
]
