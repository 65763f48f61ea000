import torch

from harness.ops.loss import (
    KINDS,
    cross_entropy_call,
    distill_call,
    grpo_call,
    stats_call,
    with_class_weight,
    z_loss_call,
)
from harness.ops.policy import policy_call
from harness.sweep import tokens
from harness.sweep.case import Case

_CLIPS = {"eps_low": (0.05, 1.0), "eps_high": (0.05, float("inf"))}


def _draw(dice, maker, **arguments):
    sizes = dice.sizes(
        lambda rows, vocab: rows * vocab,
        250_000,
        aligned=("vocab",),
        rows=(1, 8, 32, 256, 1024, 8192),
        # Tiles, then slices, then each size of cluster, up to the longest fp32 row that one holds.
        vocab=(8, 32, 256, 512, 1024, 4096, 8192, 13312, 16384, 26624, 53248, 106496, 212992, 524288),
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    return dice.make(maker, deviation=tokens.deviation(dice), shift=dice.choice((0, 0, -30, 30)), **sizes, **arguments)


def _stats(dice):
    call = tokens.with_ignored(dice, _draw(dice, stats_call, through=tokens.some_stats(dice)))
    call = tokens.with_banned(dice, tokens.with_stats(dice, call), "logits")
    return Case(tokens.with_temperature(dice, call).with_options(**dice.options(**tokens.SCALING)), tokens.judge)


def _cross_entropy(dice):
    call = tokens.with_ignored(dice, _draw(dice, cross_entropy_call, reduction=tokens.reduction(dice)))
    call = tokens.with_banned(dice, tokens.with_divisor(dice, call), "logits")
    call = dice.retype(with_class_weight(call), "class_weight") if dice.one_in(3) else call
    return Case(call.with_options(**dice.options(**tokens.SCALING, **tokens.SMOOTHING)))


def _z_loss(dice):
    call = tokens.with_mask(dice, _draw(dice, z_loss_call, reduction=tokens.reduction(dice)))
    return Case(tokens.with_divisor(dice, call).with_options(**dice.options(logit_scale=(0.25, 1.5))))


def _distill(dice):
    teacher_format = dice.choice(("logits", "logits", "probabilities"))
    call = _draw(
        dice, distill_call, kind=dice.choice(KINDS), teacher_format=teacher_format, reduction=tokens.reduction(dice)
    )
    call = tokens.with_divisor(dice, tokens.with_mask(dice, call))
    if teacher_format == "logits":
        teacher = {"teacher_temperature": 1.0} | dice.options(teacher_temperature=(0.7, 2.0))
        call = dice.retype(call, "teacher").with_options(**teacher)
    return Case(call.with_options(**dice.options(temperature=(0.7, 2.0), logit_scale=(0.25, 1.5), beta=(0.01, 0.9))))


def _with_policy_options(dice, call):
    call = dice.retype(dice.drop(call, "ref_logp", "weights"), "old_logp", "ref_logp", "advantages", "weights")
    kl_coef = dice.choice((0.0, 0.1)) if "ref_logp" in call.tensors else 0.0
    clip = {"clip": "cispo"} if dice.one_in(3) else dice.options(dual_clip=(1.1, 3.0))
    return tokens.with_divisor(dice, call).with_options(kl_coef=kl_coef, **clip, **dice.options(**_CLIPS))


def _grpo(dice):
    scaling = dice.options(temperature=(0.7, 2.0), logit_scale=(0.25, 1.5))
    call = _draw(dice, grpo_call, dtype=torch.float32, reduction=tokens.reduction(dice), **scaling)
    call = tokens.with_ignored(dice, call.with_tensors(logits=call.tensors["logits"].to(dice.dtype())))
    # Old log-probs that don't belong to their tokens give ratios that overflow.
    return Case(_with_policy_options(dice, call), never_broadcast=("logits", "target", "old_logp", "ref_logp"))


def _policy(dice):
    sizes = dice.sizes(lambda rows, length: rows * length, 70_000, rows=(1, 8, 256, 2048), length=(32, 256, 512, 8192))
    sizes["rows"] = dice.leading(sizes["rows"], 2)
    options = {"level": dice.choice(("token", "sequence")), "reduction": tokens.reduction(dice)}
    call = _with_policy_options(dice, tokens.with_mask(dice, dice.make(policy_call, **sizes, **options)))
    if dice.one_in(2):
        count = call.tensors["logp"].numel()
        cuts = sorted(dice.randint(0, count) for _ in range(dice.choice((0, 3, 300))))
        call = call.with_tensors(cu_seqlens=torch.tensor([0, *cuts, count]))
    return Case(call, never_broadcast=("cu_seqlens",))


DRAWS = {
    "token_stats": _stats,
    "cross_entropy": _cross_entropy,
    "z_loss": _z_loss,
    "distill_loss": _distill,
    "grpo_loss": _grpo,
    "policy_loss": _policy,
}
