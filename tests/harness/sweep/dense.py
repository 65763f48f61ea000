from functools import partial

import torch

from harness.calls import changed
from harness.ops import dense, fp8
from harness.sweep.case import Case
from harness.sweep.layer import gate_kind, with_shared_angles

_ROWS, _WIDTHS, _RANKS = (1, 64, 128, 256, 1024), (32, 64, 128, 256, 1024), (1, 8, 16, 20, 64, 256)
_BUDGET = 500_000


def _cost(rows, depth, width):
    return depth * width * (rows / 64 + 1) + rows * (depth + width)


def _some(dice, names):
    return tuple(name for name in names if dice.one_in(2))


def _dtypes(dice):
    dtype = dice.dtype()
    others = {role: dice.other_dtype(dtype) for role in ("lora", "norm", "tables")}
    return {"dtype": dtype, "dtypes": others | dice.options(residual=(torch.float32,))}


def _parts(dice, layers, norms):
    ranks = dice.options(**dict.fromkeys(layers, _RANKS)) if dice.one_in(2) else {}
    return {"biases": _some(dice, layers), "ranks": ranks, "norms": norms, "zero_centered": _some(dice, norms)}


def _in_either_precision(dice, sizes, maker):
    """A quarter of the cases are in FP8, with their widths rounded up."""
    if sizes.get("head_dim", 16) % 16 or not dice.one_in(4):
        return partial(maker, **sizes)
    widths = {name: -(-sizes[name] // 16) * 16 for name in sizes.keys() & {"depth", "width", "inner"}}
    return changed(partial(maker, **sizes | widths), fp8.in_fp8)


def _linear(dice):
    sizes = dice.sizes(_cost, _BUDGET, aligned=("depth", "width"), rows=_ROWS, depth=_WIDTHS, width=_WIDTHS)
    sizes["rows"] = dice.leading(sizes["rows"])
    options = dice.options(bias=(True,), rank=_RANKS, residual=(True,))
    return Case(dice.make(_in_either_precision(dice, sizes, dense.linear_call), **_dtypes(dice), **options))


def _mlp(dice):
    edges = {"rows": _ROWS, "depth": _WIDTHS, "inner": _WIDTHS}
    sizes = dice.sizes(
        lambda rows, depth, inner: _cost(rows, depth, 3 * inner), _BUDGET, aligned=("depth", "inner"), **edges
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    options = dice.options(merged=(True,), residual=(True, "x")) | _parts(dice, dense.MLP_LAYERS, _some(dice, ["norm"]))
    if dice.one_in(3):  # In FP8, a bare MLP has a backward of its own.
        options |= {"biases": (), "ranks": {}}
    call = dice.make(
        _in_either_precision(dice, sizes, dense.mlp_call), kind=gate_kind(dice), **_dtypes(dice), **options
    )
    return Case(dice.drop(call, "norm"))


def _attention_inputs(dice):
    head_dim, kv_heads = dice.choice((64, 64, 128, 128, 256, 24, 81)), dice.randint(1, 2)
    sizes = dice.sizes(
        lambda rows, depth, heads: _cost(rows, depth, (heads + 2 * kv_heads) * head_dim),
        _BUDGET,
        aligned=("depth",),
        rows=_ROWS,
        depth=_WIDTHS,
        heads=(1, 2, 4),
    )
    sizes |= {"rows": dice.leading(sizes["rows"], 2), "head_dim": head_dim, "kv_heads": kv_heads}
    options = dice.options(pairs=(5, 8, head_dim // 4), table_rows=(1, 50), interleaved=(True,), returns_x=(True,))
    options |= _parts(dice, dense.ATTENTION_LAYERS, _some(dice, dense.ATTENTION_NORMS))
    call = dice.make(_in_either_precision(dice, sizes, dense.attention_call), **_dtypes(dice), **options)
    return Case(dice.drop(with_shared_angles(dice, call, sizes["rows"]), *dense.ATTENTION_NORMS))


DRAWS = {"linear": _linear, "mlp": _mlp, "attention_inputs": _attention_inputs}
