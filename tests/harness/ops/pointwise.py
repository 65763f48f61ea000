from functools import partial

import torch

import arcweld
from arcweld import reference
from harness.calls import Call, Op, assert_exact
from harness.normals import Normals

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid", "identity")
# With limits that many of the tests' values reach.
SWIGLUS = {
    "gpt-oss": arcweld.Swiglu(alpha=1.702, gate_limit=1.0, up_limit=1.5, up_offset=1.0),
    "clamped before": arcweld.Swiglu(gate_limit=0.75, up_limit=0.75),
    "clamped after": arcweld.Swiglu(activation_limit=0.5, up_limit=1.25),
}


def activation_call(name, parts, device, dtype=torch.bfloat16, *, rows=(3, 11), cols=104, seed=0, **options):
    normal = Normals(device, dtype, seed)
    tensors = {key: normal(*rows, count * cols).mul_(2) for key, count in parts.items()}
    functions = (getattr(module, name) for module in (arcweld, reference))
    return Call(*functions, tensors, tuple(parts), normal(*rows, cols), options)


plain_call = partial(activation_call, "activation", {"x": 1})
split_call = partial(activation_call, "gated_activation", {"gate": 1, "up": 1})
merged_call = partial(activation_call, "gated_activation", {"gate": 2})


def writing_call(name, keys, device, dtype=torch.bfloat16, *, rows=(3, 11), cols=104, seed=0, wide=None, **options):
    """The tensor that `wide` names is float32."""
    normal = Normals(device, dtype, seed)
    tensors = {key: normal(*rows, cols, dtype=torch.float32 if key == wide else dtype) for key in keys}
    functions = (getattr(module, name) for module in (arcweld, reference))
    return Call(*functions, tensors, options=options, written=("out",) if "out" in keys else ())


pointwise_op = partial(
    Op,
    tile_edges={"rows": (20,), "cols": (4, 8, 1024)},
    huge={"rows": (2**19 + 1,), "cols": 4096},
    any_leading_dimensions=True,
)
training_op = partial(pointwise_op, is_for_training=True)
writing_op = partial(pointwise_op, judge=assert_exact)

OPS = [
    training_op("activation", partial(plain_call, kind="gelu"), ("x",)),
    training_op("gated_activation", split_call, ("gate", "up")),
    training_op(
        "gated_activation_merged",
        partial(merged_call, kind="gelu_tanh"),
        ("gate",),
        huge={"rows": (2**19 + 1,), "cols": 2052},
    ),
    training_op(
        "gated_activation_interleaved",
        partial(merged_call, kind=SWIGLUS["gpt-oss"], interleaved=True),
        ("gate",),
        huge={"rows": (2**19 + 1,), "cols": 2056},
    ),
    writing_op("copy_", partial(writing_call, "copy_", ("out", "x"), wide="x"), ("out", "x")),
    writing_op("fill_", partial(writing_call, "fill_", ("out",), value=0.1), ("out",)),
    writing_op("add", partial(writing_call, "add", ("a", "b", "out")), ("a", "b", "out")),
]
