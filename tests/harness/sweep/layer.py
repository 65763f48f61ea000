from dataclasses import replace
from functools import partial

import arcweld
from harness.calls import assert_exact
from harness.ops.norm import norm_call
from harness.ops.pointwise import ACTIVATIONS, merged_call, plain_call, split_call, writing_call
from harness.ops.rotary import rotary_call
from harness.sweep.case import Case


def _norm(name, dice):
    sizes = dice.sizes(
        lambda rows, width: rows * width,
        300_000,
        aligned=("width",),
        rows=(1, 8, 32, 132, 264, 1024, 8192),
        # Teams within a warp and within a block, then clusters, then rows that no cluster holds.
        width=(16, 32, 128, 512, 1024, 4096, 8192, 16384, 32768, 65536, 131072, 262144),
    )
    if name == "layer_norm":  # At a width of 1 the gradient of x is 0, which has no relative error.
        sizes["width"] = max(sizes["width"], 2)
    dtype = dice.dtype()
    dtypes = {key: dice.other_dtype(dtype) for key in ("weight", "residual")}
    dtypes["bias"] = dice.other_dtype(dtypes["weight"])
    options = dice.options(eps=(1e-3,), zero_centered=(True,), out_dtype=(dice.other_dtype(dtype),))
    sizes["rows"] = dice.leading(sizes["rows"])
    if name == "rms_norm" and dice.one_in(2):
        options["gated"], dtypes["gate"] = True, dtypes["residual"]
    call = dice.drop(dice.make(partial(norm_call, name), dtype, dtypes=dtypes, **sizes, **options), "weight", "bias")
    if name == "add_rms_norm" and dice.one_in(4):
        call = replace(call, upstream={"normed": call.upstream["normed"]})
    return Case(call)


def _pointwise_sizes(dice):
    edges = {"rows": (1, 16, 64, 1024), "cols": (4, 8, 16, 1024, 2048, 8192)}
    sizes = dice.sizes(lambda rows, cols: rows * cols, 100_000, aligned=("cols",), **edges)
    return sizes | {"rows": dice.leading(sizes["rows"], 4)}


def _activation(dice):
    return Case(dice.make(plain_call, kind=dice.choice(ACTIVATIONS), **_pointwise_sizes(dice)))


def gate_kind(dice):
    if not dice.one_in(3):
        return dice.choice(ACTIVATIONS)
    limits = dict.fromkeys(("gate_limit", "activation_limit", "up_limit"), (0.5, 1, 3))
    return arcweld.Swiglu(**dice.options(alpha=(0.5, 1.702), up_offset=(-0.5, 1), **limits))


def _gated_activation(dice):
    make = dice.choice([split_call, merged_call, partial(merged_call, interleaved=True)])
    return Case(dice.make(make, kind=gate_kind(dice), **_pointwise_sizes(dice)))


def _writing(name, keys, dice):
    options = {"value": dice.uniform(-100, 100)} if name == "fill_" else {}
    keys = keys[:-1] if name == "add" and dice.one_in(3) else keys
    call = dice.make(partial(writing_call, name, keys), **_pointwise_sizes(dice), **options)
    return Case(dice.retype(call, *keys), assert_exact)


def _rotary(name, dice):
    sizes = dice.sizes(
        lambda rows, heads, pairs, rest: rows * heads * (2 * pairs + rest),
        100_000,
        aligned=("pairs", "rest"),
        rows=(1, 32, 512),
        heads=(2, 4, 8, 40),
        pairs=(2, 8, 32, 64, 256),
        rest=(2, 16, 192),
    )
    sizes |= {"rows": dice.leading(sizes["rows"], 2), "rest": dice.choice((0, sizes["rest"]))}
    dtype = dice.dtype()
    options = dice.options(table_rows=(1, 50), interleaved=(True,))
    call = dice.make(rotary_call, dtype, name=name, table_dtype=dice.other_dtype(dtype), **sizes, **options)
    return Case(with_shared_angles(dice, call, sizes["rows"]))


def with_shared_angles(dice, call, rows):
    """Half the time, one sequence's angles serve all."""
    if len(rows) != 2 or not dice.one_in(2):
        return call
    shared = ("positions",) if "positions" in call.tensors else ("cos", "sin")
    index = dice.choice((0, slice(1)))
    return call.with_tensors(**{key: call.tensors[key][index] for key in shared})


DRAWS = {
    **{name: partial(_norm, name) for name in ("rms_norm", "add_rms_norm", "layer_norm")},
    "activation": _activation,
    "gated_activation": _gated_activation,
    "copy_": partial(_writing, "copy_", ("x", "out")),
    "fill_": partial(_writing, "fill_", ("out",)),
    "add": partial(_writing, "add", ("a", "b", "out")),
    **{name: partial(_rotary, name) for name in ("rotary", "rotary_")},
}
