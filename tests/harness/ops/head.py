from dataclasses import replace
from functools import partial
from unittest import mock

import torch

import arcweld
from arcweld._head import keeping
from arcweld.bench._suites.head_fp32 import matmul_precision
from harness.calls import Call, Op, changed, relative_error, with_options
from harness.tokens import STATS, Draw, with_temperatures


def head_call(device, dtype=torch.bfloat16, *, rows=(3, 50), width=72, vocab=517, seed=0, deviation=3.0, bias=True):
    """A head whose logits have the given deviation. Every seventh token is ignored."""
    draw = Draw(device, seed)
    tensors = {
        "hidden": draw.normal(*rows, width, dtype=dtype),
        "weight": draw.normal(vocab, width, dtype=dtype).mul_(deviation / max(width, 1) ** 0.5),
        "target": draw.targets(rows, vocab),
    }
    if bias:
        tensors["bias"] = draw.normal(vocab, dtype=dtype)
    differentiable = tuple(name for name in tensors if name != "target")
    return Call(arcweld.linear_logp, arcweld.reference.linear_logp, tensors, differentiable, draw.normal(*rows))


def head_stats_call(device, dtype=torch.bfloat16, *, through=STATS, seed=0, **sizes):
    """Gives every statistic. Gradients arrive for those in `through`."""
    call, draw = head_call(device, dtype, seed=seed, **sizes), Draw(device, seed + 100)
    return replace(
        call,
        function=arcweld.linear_token_stats,
        reference=arcweld.reference.linear_token_stats,
        upstream={name: draw.normal(*call.upstream.shape) for name in through},
        options={"argmax": True},
    )


def head_loss_call(device, dtype=torch.bfloat16, *, reduction="mean", seed=0, **sizes):
    call = head_call(device, dtype, seed=seed, **sizes)
    return replace(
        call,
        function=arcweld.linear_cross_entropy,
        reference=arcweld.reference.linear_cross_entropy,
        upstream=Draw(device, seed + 100).loss_gradient(call.upstream.shape, reduction),
        options={"reduction": reduction},
    )


def with_class_weights(call):
    """Every fifth is 0."""
    weight = call.tensors["weight"]
    class_weight = Draw(weight.device, 300).uniform(len(weight)) * 2
    class_weight[2::5] = 0
    return call.with_tensors(class_weight=class_weight)


def _with_a_last_token_that_counts(call):
    """For the test of huge calls, which looks at that token's gradient."""
    call = with_class_weights(call)
    call.tensors["class_weight"][call.tensors["target"].flatten()[-1:].clamp(min=0)] = 1
    return call


def frozen(call):
    return replace(call, differentiable=("hidden",)).with_options(recompute=None)


def short_of_memory(budget=100_000):
    """While this lasts, `recompute=None` keeps no logits whole, and a chunk has a few dozen of `head_call`'s tokens."""
    return mock.patch.multiple(keeping, BUDGET=budget, fits=lambda *_: False)


def in_chunks(call, **budget):
    return replace(call, function=short_of_memory(**budget)(call.function)).with_options(recompute=None)


def in_tf32(call):
    return replace(call, function=matmul_precision("tf32")(call.function))


def assert_within_tf32(call, results):
    """For calls so small that PyTorch's own products might not be TF32, and so can't set the bound."""
    for name, truth in call.truth().items():
        assert relative_error(results[name], truth) <= 3e-3, name


def head_with_logits(device, dtype, *terms):
    """One token's `hidden` and a `weight`, whose logits are the sum of `terms`. The dtype must hold each exactly."""
    weight = torch.zeros(len(terms[0]), 8, device=device, dtype=dtype)
    weight[:, : len(terms)] = torch.tensor(terms).T
    return torch.ones(1, 8, device=device, dtype=dtype), weight


HUGE = {"rows": (2**19 + 1,), "width": 4096, "vocab": 64}

head_op = partial(
    Op,
    row_arguments=("hidden", "target"),
    is_for_training=True,
    parameters=("weight", "bias"),
    size_steps={"width": (1, 8)},
    results_not_by_row=("weight", "bias"),
    huge=HUGE,
    any_leading_dimensions=True,
    layout_picks_kernel=("weight",),
)
# The tokens are counted after one in seven has been left out, so each edge appears twice. All entries share their
# main loops, and only the first sweeps the width.
OPS = [
    head_op(
        "linear_logp",
        head_call,
        tile_edges={
            "rows": (64, 75, 128, 149, 256, 299, 4096),
            "width": (16, 32, 64, 128, 256),
            "vocab": (8, 64, 128, 192, 256, 384, 2048),
        },
    ),
    head_op(
        "linear_logp_kept",
        with_options(head_call, recompute=False),
        tile_edges={"rows": (64, 128, 149, 299), "vocab": (8, 64, 128, 192, 384)},
    ),
    head_op(
        "linear_logp_frozen",
        changed(partial(head_call, bias=False), frozen),
        parameters=("weight",),
        tile_edges={"rows": (128, 149), "vocab": (8, 192)},
    ),
    head_op(
        "linear_token_stats",
        changed(head_stats_call, with_temperatures),
        row_arguments=("hidden", "target", "temperature"),
        tile_edges={"rows": (64, 128, 149), "vocab": (8, 128, 192, 2048)},
    ),
    head_op(
        "linear_cross_entropy",
        changed(partial(head_loss_call, bias=False), _with_a_last_token_that_counts),
        parameters=("weight",),
        tile_edges={"rows": (64, 75, 128, 149, 299), "width": (16, 64), "vocab": (8, 64, 128, 192, 384)},
        huge=HUGE | {"reduction": "sum"},
    ),
    head_op(
        "linear_cross_entropy_kept",
        with_options(head_loss_call, label_smoothing=0.1, z_loss=0.01, recompute=False),
        tile_edges={"rows": (128, 1024), "vocab": (8, 128, 192)},
        huge=HUGE | {"reduction": "sum"},
    ),
]
