"""Other libraries' heads, as variants."""

import importlib
import os
import sys
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from arcweld.bench import Variant
from arcweld.bench._peers import chunk_mem_const, gpu_peer, liger_peer, pytorch_peers

QUACK_CHUNK = 4096  # Its default


def eager_loss(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), target, reduction=reduction)


def eager_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = functional.linear(hidden, weight).float().log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def torch_chunked(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean", **settings: Any) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(**settings)  # type: ignore[attr-defined,unused-ignore]
    loss: Tensor = functional.linear_cross_entropy(  # type: ignore[attr-defined,unused-ignore]
        hidden, weight, target, reduction=reduction, options=options
    )
    return loss.float()


def liger(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    loss: Tensor = liger_fused_linear_cross_entropy(hidden, weight, target, **options)
    return loss


def tuned_liger(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return liger(hidden, weight, target, chunk_mem_const=chunk_mem_const(len(hidden), weight), **options)


def cut_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean", filter_eps: str | None = "auto"
) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    loss: Tensor = linear_cross_entropy(hidden, weight, target, reduction=reduction, filter_eps=filter_eps)
    return loss


@cache
def autotuned_cce_package() -> Any:
    """A second copy of the package, since it reads `CCE_AUTOTUNE` when it is imported."""
    with mock.patch.dict(os.environ, CCE_AUTOTUNE="1"):
        first = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("cut_cross_entropy")}
        try:
            return importlib.import_module("cut_cross_entropy")
        finally:
            sys.modules.update(first)


def autotuned_cce(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Any:
    return autotuned_cce_package().linear_cross_entropy(hidden, weight, target, reduction=reduction)


def liger_cutedsl_tokens(hidden: Tensor, weight: Tensor, target: Tensor, entropy: bool = False) -> Any:
    from liger_kernel.ops.cutedsl.ops import LigerFusedScaledCrossEntropySM90Function

    # Its check of the targets would wait for the device, which ours doesn't.
    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")
    results = LigerFusedScaledCrossEntropySM90Function.apply(hidden, weight, target, 1.0, -100, 1, entropy)
    return (-results[0], results[1]) if entropy else -results


def liger_cutedsl_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

    return liger_fused_linear_cross_entropy_sm90(hidden, weight, target)


def quack_with_logits(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Any:
    from quack.linear_cross_entropy import linear_cross_entropy_func

    return linear_cross_entropy_func(hidden, weight, None, target, reduction=reduction, inplace_backward=True)


def quack_chunked(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    """It gives only a reduced loss."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # It refuses a square chunk, whose rows it can't tell from its columns.
    chunk_size = QUACK_CHUNK * (2 if hidden.shape[-1] == QUACK_CHUNK else 1)
    return chunked_linear_cross_entropy(hidden, weight, target, chunk_size)


def as_logp(peer: Variant) -> Variant:
    def forward(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
        return -peer.forward(hidden, weight, target, reduction="none")

    return replace(peer, forward=forward)


liger_cutedsl = partial(gpu_peer, "liger-cutedsl", requires="liger_kernel.ops.cutedsl.ops")
quack = partial(gpu_peer, requires="quack.linear_cross_entropy")
chunked = partial(Variant, peer=True, requires="torch.nn.functional:linear_cross_entropy")
PYTORCH = pytorch_peers(eager_loss)
WITH_ANY_REDUCTION = [
    *PYTORCH,
    chunked("torch-chunked", torch_chunked),
    chunked("torch-chunked-tuned", partial(torch_chunked, chunking_method=None)),
    liger_peer("liger", liger),
    liger_peer("liger-tuned", tuned_liger),
    gpu_peer("cce", cut_cross_entropy, requires="cut_cross_entropy"),
    gpu_peer("cce-exact", partial(cut_cross_entropy, filter_eps=None), requires="cut_cross_entropy"),
    gpu_peer("cce-tuned", autotuned_cce, requires="cut_cross_entropy"),
]

PYTORCH_LOGP = [*map(as_logp, PYTORCH)]
LOGP_PEERS = [
    *map(as_logp, [*WITH_ANY_REDUCTION, quack("quack", quack_with_logits)]),
    liger_cutedsl(liger_cutedsl_tokens),
]
LOSS_PEERS = [
    *WITH_ANY_REDUCTION,
    quack("quack", quack_chunked),
    quack("quack-tuned", quack_with_logits),
    liger_cutedsl(liger_cutedsl_loss),
]
ENTROPY_PEERS = [*pytorch_peers(eager_entropy), liger_cutedsl(partial(liger_cutedsl_tokens, entropy=True))]
