from dataclasses import replace
from functools import partial

import torch

import arcweld
from harness.calls import Call, Op, changed
from harness.normals import Normals

NO_CLIP = {"eps_low": 1.0, "eps_high": torch.inf}


def _with_masked_logp(function):
    """Renames the result's `logp`, since the gradient has that name."""

    def renamed(**arguments):
        result = function(**arguments)
        return {"loss": result.loss, "masked_logp": result.logp, "clip_fraction": result.clip_fraction, "kl": result.kl}

    return renamed


def policy_call(device, dtype=torch.bfloat16, *, rows=(3, 5), length=37, seed=0, lean=False, **options):
    """Sequences whose ratios fall on both sides of the clip at either level. Every seventh token is masked.

    A lean call leaves out the optional tensors that are as large as the log-probs.
    """
    normal = Normals(device, dtype, seed)
    logp = normal(*rows, length).abs_().neg_()
    tensors = {
        "logp": logp,
        "old_logp": normal(*rows, length).add_(normal(*rows, 1)).mul_(0.2).add_(logp),
        "advantages": normal(*rows, 1),
        "mask": torch.ones_like(logp, dtype=torch.bool),
    }
    tensors["mask"].view(-1)[3::7] = False
    if not lean:
        tensors |= {"ref_logp": logp + 0.5 * normal(*rows, length), "weights": normal(*rows, length).abs()}
    options = {"eps_high": 0.28, "kl_coef": 0.0 if lean else 0.1} | options
    upstream = normal(*(logp.shape if options.get("reduction") == "none" else ()), dtype=torch.float32)
    functions = map(_with_masked_logp, (arcweld.policy_loss, arcweld.reference.policy_loss))
    return Call(*functions, tensors, ("logp",), {"loss": upstream}, options)


def halves(logp):
    """The `cu_seqlens` that cut each row of tokens in two."""
    return torch.arange(2 * logp.shape[:-1].numel() + 1, device=logp.device) * logp.shape[-1] // 2


def packed(call):
    """The offsets are made in the call, so that they follow a change of its rows."""

    def in_halves(function):
        return lambda logp, **others: function(logp=logp, **others, level="sequence", cu_seqlens=halves(logp))

    return replace(call, function=in_halves(call.function), reference=in_halves(call.reference))


def _op(name, change=lambda call: call, **options):
    return Op(
        name,
        changed(partial(policy_call, **options), change),
        row_arguments=("logp", "old_logp", "advantages", "mask", "ref_logp", "weights"),
        is_for_training=True,
        tile_edges={"rows": (14, 221, 1771), "length": (32, 256)},
        # With no clip, the last row is sure to have a gradient.
        huge={"rows": (2**19 + 1,), "length": 4096, "dtype": torch.float32, "lean": True, "reduction": "sum"} | NO_CLIP,
        any_leading_dimensions=True,
    )


OPS = [
    _op("policy_loss", dual_clip=1.5),
    _op("policy_loss_by_sequence", level="sequence", reduction="none"),
    _op("policy_loss_packed_cispo", packed, clip="cispo"),
]
