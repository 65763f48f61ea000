from functools import partial

import torch

import arcweld
from harness.calls import Call, Op
from harness.normals import Normals

USUAL = {"heads": 16, "value_heads": 32, "key_size": 128, "value_size": 128}
BY_TOKEN = ("q", "k", "v", "a", "b", "log_decay", "beta")


def delta_call(
    device,
    dtype=torch.bfloat16,
    *,
    name="gdn_decode",
    rows=(3,),
    tokens=2,
    heads=2,
    value_heads=4,
    key_size=72,
    value_size=24,
    pool=None,
    layout="kv",
    state_dtype=torch.float32,
    seed=0,
):
    """Decays run from about 0.3 to 0.9999. By default the pool has a slot for each row."""
    normal = Normals(device, dtype, seed)
    (batch,) = rows
    tensors = {
        "q": normal(batch, tokens, heads, key_size),
        "k": normal(batch, tokens, heads, key_size),
        "v": normal(batch, tokens, value_heads, value_size),
    }
    a, b = normal(batch, tokens, value_heads), normal(batch, tokens, value_heads)
    log_rates = torch.linspace(-8, 0, value_heads, device=device)
    if name == "gdn_decode":
        tensors |= {"a": a, "b": b, "A_log": log_rates, "dt_bias": normal(value_heads)}
    else:
        tensors |= {"log_decay": -log_rates.exp() * a.abs(), "beta": b.sigmoid()}
    sizes = (key_size, value_size) if layout == "kv" else (value_size, key_size)
    tensors["state"] = normal(batch if pool is None else pool, value_heads, *sizes, dtype=state_dtype)
    functions = getattr(arcweld, name), getattr(arcweld.reference, name)
    return Call(*functions, tensors, options={"state_layout": layout}, written=("state",))


def pick(call, index):
    """Indexes the tensors that are `[B, T, ...]`."""
    return call.with_tensors(**{name: tensor[index] for name, tensor in call.tensors.items() if name in BY_TOKEN})


def with_indices(call, dtype=torch.int32, **indices):
    device = call.tensors["q"].device
    return call.with_tensors(**{name: torch.tensor(x, dtype=dtype, device=device) for name, x in indices.items()})


def slotted_call(device, dtype=torch.bfloat16, *, rows=(3,), **sizes):
    """The first of several rows is padding, so that rows may all have its slot."""
    call = delta_call(device, dtype, name="gated_delta_rule", layout="vk", rows=rows, pool=rows[0] + 2, **sizes)
    slots = torch.arange(rows[0], 0, -1, device=device)
    slots[: min(len(slots) - 1, 1)] = -1
    return call.with_tensors(slots=slots)


_op = partial(
    Op,
    tile_edges={"key_size": (8, 32, 64, 128, 252), "value_size": (8, 16, 32, 64, 256), "tokens": (2,)},
    size_steps={"key_size": (1, 4), "value_size": (1, 8)},
)
OPS = [
    _op(
        "gdn_decode",
        delta_call,
        row_arguments=("q", "k", "v", "a", "b", "state"),
        huge={"rows": (4097,), "value_heads": 32, "key_size": 128, "value_size": 128, "state_dtype": torch.bfloat16},
    ),
    _op(
        "gated_delta_rule",
        slotted_call,
        row_arguments=("q", "k", "v", "log_decay", "beta", "slots"),
        huge={"rows": (1025,), "tokens": 128, "heads": 1, "value_heads": 64, "key_size": 4, "value_size": 256},
        results_not_by_row=("state",),
    ),
]
