from functools import partial

import torch

import arcweld
from harness.calls import Call, Op, changed, with_options
from harness.tokens import IGNORED, STATS, Draw, with_temperatures

KINDS = ("cross_entropy", "forward_kl", "reverse_kl", "jsd")


def _logits_and_target(draw, dtype, *, rows=(3, 11), vocab=517, deviation=3.0, shift=0.0):
    return draw.normal(*rows, vocab, dtype=dtype).mul_(deviation).add_(shift), draw.targets(rows, vocab)


def _call(name, tensors, upstream, **options):
    return Call(getattr(arcweld, name), getattr(arcweld.reference, name), tensors, ("logits",), upstream, options)


def stats_call(device, dtype=torch.bfloat16, *, through=STATS, seed=0, **sizes):
    """Gives every statistic. Gradients arrive for those in `through`."""
    draw = Draw(device, seed)
    logits, target = _logits_and_target(draw, dtype, **sizes)
    upstream = {name: draw.normal(*target.shape) for name in through}
    return _call("token_stats", {"logits": logits, "target": target}, upstream, argmax=True)


def cross_entropy_call(device, dtype=torch.bfloat16, *, reduction="mean", seed=0, **sizes):
    draw = Draw(device, seed)
    logits, target = _logits_and_target(draw, dtype, **sizes)
    upstream = draw.loss_gradient(target.shape, reduction)
    return _call("cross_entropy", {"logits": logits, "target": target}, upstream, reduction=reduction)


def with_class_weight(call):
    logits = call.tensors["logits"]
    return call.with_tensors(class_weight=2 * Draw(logits.device, 300).uniform(logits.shape[-1]) + 0.1)


def weighted_call(*args, **sizes):
    return with_class_weight(cross_entropy_call(*args, **sizes)).with_options(label_smoothing=0.1, z_loss=1e-3)


def z_loss_call(device, dtype=torch.bfloat16, *, reduction="mean", seed=0, **sizes):
    draw = Draw(device, seed)
    logits, target = _logits_and_target(draw, dtype, **sizes)
    upstream = draw.loss_gradient(target.shape, reduction)
    return _call("z_loss", {"logits": logits, "mask": target != IGNORED}, upstream, reduction=reduction)


def distill_call(
    device, dtype=torch.bfloat16, *, kind="forward_kl", teacher_format="logits", reduction="mean", seed=0, **sizes
):
    """The teacher is the student plus noise. Its probabilities are fp32, since fp16 would round many to 0."""
    draw = Draw(device, seed)
    logits, target = _logits_and_target(draw, dtype, **sizes)
    teacher = draw.normal(*logits.shape, dtype=dtype).add_(logits)
    if teacher_format == "probabilities":
        teacher = teacher.softmax(-1, dtype=torch.float32).clamp_(min=1e-30)
    tensors = {"logits": logits, "teacher": teacher, "mask": target != IGNORED}
    upstream = draw.loss_gradient(target.shape, reduction)
    return _call("distill_loss", tensors, upstream, kind=kind, teacher_format=teacher_format, reduction=reduction)


def grpo_call(device, dtype=torch.bfloat16, *, reduction="mean", temperature=1.0, logit_scale=1.0, seed=0, **sizes):
    """The old and the reference log-probs are near the new ones, so that some ratios pass each bound."""
    draw = Draw(device, seed)
    logits, target = _logits_and_target(draw, dtype, **sizes)
    rows, chosen = target.shape, target.clamp(min=0).unsqueeze(-1)
    logp = (logits * (logit_scale / temperature)).log_softmax(-1).gather(-1, chosen).squeeze(-1)
    tensors = {
        "logits": logits,
        "target": target,
        "advantages": draw.normal(*rows) + 0.5,
        "old_logp": logp + 0.25 * draw.normal(*rows),
        "ref_logp": logp + 0.5 * draw.normal(*rows),
        "weights": draw.uniform(*rows) + 0.5,
    }
    options = {"reduction": reduction, "temperature": temperature, "logit_scale": logit_scale, "kl_coef": 0.04}
    return _call("grpo_loss", tensors, {"loss": draw.loss_gradient(rows, reduction)}, **options)


def near_call(*args, distance=1e-2, **sizes):
    """The teacher's logits are within `distance` of the student's."""
    call = distill_call(*args, **sizes)
    logits = call.tensors["logits"]
    return call.with_tensors(teacher=logits + distance * (2 * Draw(logits.device, 400).uniform(*logits.shape) - 1))


LOSSES = {
    "cross_entropy": cross_entropy_call,
    "smoothed_cross_entropy": with_options(cross_entropy_call, label_smoothing=0.1, z_loss=1e-3),
    "weighted_cross_entropy": weighted_call,
    "z_loss": z_loss_call,
    **{f"distill_{kind}": partial(distill_call, kind=kind) for kind in KINDS},
    "distill_probabilities": partial(distill_call, teacher_format="probabilities"),
    "grpo_loss": grpo_call,
}
"""One maker for each arithmetic that the kernels have."""

HUGE = {"rows": (2**14 + 1,), "vocab": 2**17}

_op = partial(
    Op,
    is_for_training=True,
    tile_edges={"vocab": (8, 256, 2048)},
    huge=HUGE | {"reduction": "sum"},
    any_leading_dimensions=True,
)
# The losses share a kernel, so one entry with a teacher and one without sweep its sizes. Some entries have aligned
# rows and some odd ones, and some are reduced and some not.
_SWEEP = {"vocab": (8, 32, 256, 1024, 2048, 4096, 8192, 16384, 32768), "rows": (32, 256, 1024)}
OPS = [
    _op(
        "token_stats",
        changed(stats_call, with_temperatures),
        row_arguments=("logits", "target", "temperature"),
        huge=HUGE,
    ),
    _op("cross_entropy", cross_entropy_call, row_arguments=("logits", "target"), tile_edges=_SWEEP),
    _op("cross_entropy_weighted", weighted_call, row_arguments=("logits", "target")),
    _op("z_loss", partial(z_loss_call, vocab=1032), row_arguments=("logits", "mask")),
    _op(
        "distill_forward_kl",
        partial(distill_call, vocab=1032),
        row_arguments=("logits", "teacher", "mask"),
        tile_edges=_SWEEP,
    ),
    _op(
        "distill_reverse_kl_unreduced",
        partial(distill_call, kind="reverse_kl", reduction="none"),
        row_arguments=("logits", "teacher", "mask"),
        huge=HUGE,
    ),
    _op(
        "distill_jsd",
        with_options(partial(distill_call, kind="jsd"), beta=0.3),
        row_arguments=("logits", "teacher", "mask"),
    ),
    _op("grpo_loss", grpo_call, row_arguments=("logits", "target", "advantages", "old_logp", "ref_logp", "weights")),
]
