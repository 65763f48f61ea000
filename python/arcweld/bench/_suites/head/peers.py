"""Other libraries' heads, as variants."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from arcweld.bench import Variant

QUACK_CHUNK = 4096  # Its default


def eager_loss(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), target, reduction=reduction)


def eager_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = functional.linear(hidden, weight).float().log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def torch_chunked(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined,unused-ignore]
    loss: Tensor = functional.linear_cross_entropy(  # type: ignore[attr-defined,unused-ignore]
        hidden, weight, target, reduction=reduction, options=options
    )
    return loss.float()


def liger(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    loss: Tensor = liger_fused_linear_cross_entropy(hidden, weight, target, reduction=reduction)
    return loss


def cut_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean", filter_eps: str | None = "auto"
) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    loss: Tensor = linear_cross_entropy(hidden, weight, target, reduction=reduction, filter_eps=filter_eps)
    return loss


def liger_cutedsl_tokens(hidden: Tensor, weight: Tensor, target: Tensor, entropy: bool = False) -> Any:
    from liger_kernel.ops.cutedsl.ops import LigerFusedScaledCrossEntropySM90Function

    # Its check of the targets would wait for the device, which ours doesn't.
    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")
    results = LigerFusedScaledCrossEntropySM90Function.apply(hidden, weight, target, 1.0, -100, 1, entropy)
    return (-results[0], results[1]) if entropy else -results


def liger_cutedsl_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

    return liger_fused_linear_cross_entropy_sm90(hidden, weight, target)


def quack(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Any:
    """Its fused head gives only a reduced loss."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy, linear_cross_entropy_func

    if reduction == "none":
        return linear_cross_entropy_func(hidden, weight, None, target, reduction=reduction, inplace_backward=True)
    # It refuses a square chunk, whose rows it can't tell from its columns.
    chunk_size = QUACK_CHUNK * (2 if hidden.shape[-1] == QUACK_CHUNK else 1)
    return chunked_linear_cross_entropy(hidden, weight, target, chunk_size, reduction=reduction)


def as_logp(peer: Variant) -> Variant:
    def forward(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
        return -peer.forward(hidden, weight, target, reduction="none")

    return replace(peer, forward=forward)


PYTORCH = [Variant("eager", eager_loss, peer=True), Variant("compile", eager_loss, compile=True, peer=True)]
gpu_peer = partial(Variant, peer=True, devices=["cuda"])
liger_cutedsl = partial(gpu_peer, "liger-cutedsl", requires="liger_kernel.ops.cutedsl.ops")
WITH_ANY_REDUCTION = [
    *PYTORCH,
    Variant("torch-chunked", torch_chunked, peer=True, requires="torch.nn.functional:linear_cross_entropy"),
    gpu_peer("liger", liger, requires="liger_kernel.transformers.functional"),
    gpu_peer("cce", cut_cross_entropy, requires="cut_cross_entropy"),
    gpu_peer("cce-exact", partial(cut_cross_entropy, filter_eps=None), requires="cut_cross_entropy"),
    gpu_peer("quack", quack, requires="quack.linear_cross_entropy"),
]

PYTORCH_LOGP = [*map(as_logp, PYTORCH)]
LOGP_PEERS = [*map(as_logp, WITH_ANY_REDUCTION), liger_cutedsl(liger_cutedsl_tokens)]
LOSS_PEERS = [*WITH_ANY_REDUCTION, liger_cutedsl(liger_cutedsl_loss)]
ENTROPY_PEERS = [
    *(replace(peer, forward=eager_entropy) for peer in PYTORCH),
    liger_cutedsl(partial(liger_cutedsl_tokens, entropy=True)),
]
