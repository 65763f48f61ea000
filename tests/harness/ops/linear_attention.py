from dataclasses import replace
from functools import partial

import torch

import arcweld
from harness.calls import Call, Op, assert_accurate
from harness.normals import Normals

BY_TOKEN = ("q", "k", "v", "a", "b", "log_decay", "beta", "x")
FUSED_HEADS = {"heads": 1, "value_heads": 2, "key_size": 128, "value_size": 128}


def _batch(rows, bounds):
    """`rows` are `(B, T)`, or `(T,)` for packed ones. By default they have an empty sequence and end in padding."""
    if len(rows) == 2:
        return rows, rows[0], None
    (length,) = rows
    bounds = [0, length // 8, length // 8, length - length // 10] if bounds is None else bounds
    return (1, length), len(bounds) - 1, bounds


def _call(name, tensors, out, bounds, state, **options):
    """With a `state` maker, a state goes in, and one comes out that gets a gradient."""
    upstream = {"out": out}
    if state is not None:
        tensors["initial_state"], upstream["state"], options["return_state"] = state(), state(), True
    differentiable = tuple(tensors)
    if bounds is not None:
        tensors["cu_seqlens"] = torch.tensor(bounds, device=out.device)
    return Call(getattr(arcweld, name), getattr(arcweld.reference, name), tensors, differentiable, upstream, options)


def rule_call(
    device,
    dtype=torch.bfloat16,
    *,
    name="gdn_chunked",
    rows=(2, 9),
    bounds=None,
    heads=2,
    value_heads=4,
    key_size=12,
    value_size=8,
    rates=(1e-3, 1.0),
    layout="kv",
    seed=0,
):
    """The heads' `exp(A_log)` span `rates`. With a `layout` of None, no state goes in or out."""
    normal, (rows, count, bounds) = Normals(device, dtype, seed), _batch(rows, bounds)
    tensors = {name: normal(*rows, heads, key_size) for name in "qk"} | {"v": normal(*rows, value_heads, value_size)}
    a, b = normal(*rows, value_heads), normal(*rows, value_heads)
    log_rates = torch.linspace(*torch.tensor(rates).log().tolist(), value_heads, device=device)
    if name == "gdn_chunked":
        tensors |= {"a": a, "b": b, "A_log": log_rates, "dt_bias": normal(value_heads)}
    else:
        tensors |= {"log_decay": (-log_rates.exp() * a.abs()).to(dtype), "beta": b.sigmoid()}
    sizes = (key_size, value_size) if layout == "kv" else (value_size, key_size)
    state = layout and partial(normal, count, value_heads, *sizes, dtype=torch.float32)
    return _call(name, tensors, normal(*rows, value_heads, value_size), bounds, state, state_layout=layout)


def conv_call(
    device, dtype=torch.bfloat16, *, rows=(2, 9), bounds=None, channels=24, width=4, states=True, seed=0, **options
):
    normal, (rows, count, bounds) = Normals(device, dtype, seed), _batch(rows, bounds)
    tensors = {"x": normal(*rows, channels), "weight": normal(channels, width), "bias": normal(channels)}
    state = partial(normal, count, width - 1, channels, dtype=torch.float32) if states else None
    return _call("causal_conv1d", tensors, normal(*rows, channels), bounds, state, **options)


def stateless(call):
    options = call.options | {"return_state": False}
    return replace(call.without("initial_state"), upstream={"out": call.upstream["out"]}, options=options)


def tokens_of(call, index, sequence=None):
    """Some tokens of each row, as a call without bounds. With `sequence`, only that one's states."""
    by_token = {name: x[:, index] for name, x in call.inputs().items() if name in (*BY_TOKEN, "upstream_out")}
    states = {name: x[sequence, None] for name, x in call.inputs().items() if "state" in name and sequence is not None}
    return call.without("cu_seqlens").with_inputs(**by_token, **states)


def assert_within_bf16_bounds(call, results):
    """Hopper's kernels round the operands of their products to bf16, which the reference never does."""
    if call.tensors["v"].dtype != torch.bfloat16:
        assert_accurate(call, results)
        return
    gate = ("a",) if "A_log" in call.tensors and "a" not in call.differentiable else ()
    truth = replace(call, differentiable=call.differentiable + gate).truth()
    assert results.keys() == truth.keys() - set(gate)
    for name, result in results.items():
        assert result.shape == truth[name].shape, name
        # A parameter's gradient is a sum over the tokens, which may cancel by chance. Its terms give the scale.
        size = truth[name].abs() + (truth["a"].abs().sum((0, 1)) if name in ("A_log", "dt_bias") else 0)
        limit = 2e-2 if name in call.differentiable else 1e-2
        assert (result - truth[name]).norm() <= limit * size.norm(), name


def _in_two_rows(make):
    """The hazards' lone size is the length."""
    return lambda *args, rows=(9,), **sizes: make(*args, rows=(2, *rows)[-2:], **sizes)


_op = partial(Op, row_arguments=BY_TOKEN, is_for_training=True)
_rule = partial(
    _op,
    tile_edges={"rows": (64,)},
    huge={"rows": (513, 1024), "value_heads": 32, "layout": None},
    is_composed=True,
    judge=assert_within_bf16_bounds,
    results_not_by_row=("A_log", "dt_bias", "state"),
)
_conv = partial(
    _op,
    size_steps={"channels": (1, 8)},
    huge={"rows": (65, 4096), "channels": 8192, "states": False},
    results_not_by_row=("weight", "bias", "state"),
)
OPS = [
    _rule("gdn_chunked", _in_two_rows(partial(rule_call, **FUSED_HEADS))),
    _rule("chunked_delta_rule", partial(rule_call, name="chunked_delta_rule", rows=(11,), layout="vk", **FUSED_HEADS)),
    _conv("causal_conv1d", _in_two_rows(conv_call), tile_edges={"rows": (3, 16, 64), "channels": (256, 1024)}),
    _conv("causal_conv1d_packed", partial(conv_call, rows=(21,), width=3), tile_edges={"rows": (16, 128)}),
]
