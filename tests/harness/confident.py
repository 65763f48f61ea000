"""Calls in which each row has one nearly certain token, and the bound on their results."""

from functools import partial

import torch

from harness.calls import changed, relative_error, with_options
from harness.ops.head import head_call, head_loss_call, head_stats_call
from harness.ops.loss import KINDS, cross_entropy_call, distill_call, grpo_call, stats_call, with_class_weight
from harness.tokens import Draw

ROWS = 24
# Over 517 logits of deviation 1, these make 1 - p about 4e-2, 6e-3, 1e-5 and 1e-8.
LEADS = (10.0, 12.0, 18.0, 25.0)


def lead_in_head(call, lead):
    """Feature n is token n's alone, and raises its target alone."""
    hidden, weight, target = (call.tensors[name] for name in ("hidden", "weight", "target"))
    hidden[:, :ROWS] = lead * torch.eye(ROWS, device=hidden.device)
    weight[:, :ROWS] = torch.nn.functional.one_hot(target.clamp(min=0), len(weight)).T


def _lead_in_logits(call, lead):
    logits = call.tensors["logits"]
    target = call.tensors.get("target", Draw(logits.device, 7).targets((ROWS,), logits.shape[-1]))
    logits.scatter_(-1, target.clamp(min=0).unsqueeze(-1), lead)


def _confident(make):
    def make_confident(device, dtype, lead, **sizes):
        call = make(device, dtype, rows=(ROWS,), deviation=1.0, **sizes)
        (lead_in_head if "hidden" in call.tensors else _lead_in_logits)(call, lead)
        return call

    return make_confident


def _with_temperatures(call):
    return call.with_tensors(temperature=torch.linspace(0.9, 1.2, ROWS, device=call.tensors["target"].device))


def _on_policy(call):
    zeros = torch.zeros_like(call.tensors["old_logp"])
    return call.with_tensors(old_logp=zeros, ref_logp=zeros - 0.5)


def _taught_by(call, teach):
    return call.with_tensors(teacher=teach(call.tensors["logits"], call.tensors["teacher"]))


def _agreeing(logits, teacher):
    return teacher.scatter(-1, logits.argmax(-1, keepdim=True), logits.amax(-1, keepdim=True) + 2)


def _one_hot(logits, _teacher):
    return torch.nn.functional.one_hot(logits.argmax(-1), logits.shape[-1]).float()


def _distillation(kind, teach, teacher_format="logits"):
    make = _confident(partial(distill_call, kind=kind, reduction="none"))
    return with_options(changed(make, _taught_by, teach=teach), teacher_format=teacher_format)


_CAPPED = {"softcap": 50.0, "logit_scale": 1.1}
# So small that every term of the loss matters.
_SMOOTHED = {"label_smoothing": 1e-8, "z_loss": 1e-10}


def _softmax_calls(prefix, stats, loss):
    unreduced = _confident(partial(loss, reduction="none"))
    return {
        f"{prefix}token_stats, logp and entropy": _confident(partial(stats, through=("logp", "entropy"))),
        f"{prefix}token_stats, entropy": changed(_confident(partial(stats, through=("entropy",))), _with_temperatures),
        f"{prefix}token_stats, capped": with_options(_confident(partial(stats, through=("logp",))), **_CAPPED),
        f"{prefix}cross_entropy": _confident(loss),
        f"{prefix}cross_entropy, scaled": _confident(partial(loss, seed=1)),
        f"{prefix}cross_entropy, smoothed": with_options(unreduced, **_SMOOTHED, **_CAPPED),
    }


HEADS = {
    "linear_logp": with_options(_confident(head_call), temperature=0.9),
    **_softmax_calls("linear_", head_stats_call, head_loss_call),
}
LOSSES = {
    **_softmax_calls("", stats_call, cross_entropy_call),
    "cross_entropy, weighted": changed(_confident(cross_entropy_call), with_class_weight),
    "grpo_loss": changed(_confident(grpo_call), _on_policy),
    **{f"{kind}, a confident teacher": _distillation(kind, _agreeing) for kind in KINDS},
    "reverse_kl, a doubting teacher": _distillation("reverse_kl", lambda _, teacher: teacher.clamp(max=2)),
    "jsd, a doubting teacher": _distillation("jsd", lambda _, teacher: teacher.clamp(max=2)),
    "reverse_kl, probabilities": _distillation(
        "reverse_kl", lambda _, t: t.float().clamp(max=2).softmax(-1), "probabilities"
    ),
    "cross_entropy, probabilities": _distillation(
        "cross_entropy", lambda *both: _agreeing(*both).float().softmax(-1), "probabilities"
    ),
    "forward_kl, one-hot": _distillation("forward_kl", _one_hot, "probabilities"),
}


def assert_small_values_are_accurate(call, results):
    """Each result is within 1e-3 of its own size, however small that is. A bf16 one also has its rounding."""
    for name, truth in call.truth().items():
        if truth.is_floating_point():
            bound = 1e-3 if results[name].dtype == torch.float32 else 1e-2
            assert relative_error(results[name], truth) <= bound, name
