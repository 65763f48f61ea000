from dataclasses import replace
from functools import partial

import torch

import arcweld
from harness.calls import Call, with_options
from harness.ops.head import head_call, head_op
from harness.tokens import IGNORED, Draw

KINDS = ("forward_kl", "reverse_kl", "cross_entropy", "jsd")
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
HEAD = ("hidden", "weight", "bias")


def linear_distill_call(
    device, dtype=torch.bfloat16, *, kind="forward_kl", reduction="mean", through=("loss",), seed=0, **sizes
):
    """A student, and a teacher that is unrelated to it. Gradients arrive for the results in `through`."""
    teacher_dtype, teacher_width = sizes.pop("teacher_dtype", dtype), sizes.pop("teacher_width", 136)
    student = head_call(device, dtype, seed=seed, **sizes)
    teacher = head_call(device, teacher_dtype, seed=seed + 50, **sizes | {"width": teacher_width})
    mask = student.tensors["target"] != IGNORED
    tensors = {name: student.tensors[name] for name in student.differentiable}
    tensors |= {f"teacher_{name}": teacher.tensors[name] for name in teacher.differentiable}
    draw = Draw(device, seed + 100)
    upstream = {"loss": draw.loss_gradient(mask.shape, reduction), "entropy": draw.normal(*mask.shape)}
    return Call(
        arcweld.linear_distill_loss,
        arcweld.reference.linear_distill_loss,
        tensors | {"mask": mask},
        student.differentiable,
        {name: upstream[name] for name in through},
        {"kind": kind, "reduction": reduction, "entropy": "entropy" in through},
    )


def self_taught(call):
    """The teacher is a copy of the student."""
    return call.with_tensors(**{f"teacher_{name}": call.tensors[name].clone() for name in HEAD if name in call.tensors})


def unmasked(call):
    return replace(call, tensors={name: tensor for name, tensor in call.tensors.items() if name != "mask"})


_op = partial(
    head_op,
    row_arguments=("hidden", "teacher_hidden", "mask"),
    layout_picks_kernel=("weight", "teacher_weight"),
    size_steps={"width": (1, 8), "teacher_width": (1, 8)},
    huge={"rows": (2**19 + 1,), "width": 64, "teacher_width": 4096, "vocab": 64, "reduction": "none"},
)
OPS = [
    _op(
        "linear_distill_loss",
        linear_distill_call,
        tile_edges={"rows": (75, 128, 149, 299), "teacher_width": (64,), "vocab": (8, 64, 128, 192, 2048)},
    ),
    _op(
        "linear_distill_loss_recomputed",
        with_options(
            partial(linear_distill_call, kind="jsd", reduction="none", through=("loss", "entropy")), recompute=True
        ),
        tile_edges={"rows": (75, 149, 299), "width": (64,), "vocab": (8, 128, 192)},
    ),
]
