"""The causal convolution, with SiLU and without a bias, as in Qwen3.5."""

import os
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Work
from arcweld.bench._peers import gpu_peer, pytorch_peers
from arcweld.bench._suite import autograd_backward
from arcweld.bench._suites.linear_attention.packed import our_variants


def make_case(batch: int, tokens: int, channels: int, width: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    normal = partial(torch.randn, dtype=dtype, device=device)
    x, weight = normal(batch, tokens, channels), normal(channels, width) / 2
    return Case(
        inputs={"x": x.requires_grad_(), "weight": weight.requires_grad_()},
        upstream=normal(x.shape),
        forward=Work(read=x.nbytes + weight.nbytes, written=x.nbytes),
        forward_backward=Work(read=3 * x.nbytes + 2 * weight.nbytes, written=2 * x.nbytes + weight.nbytes),
    )


def eager(x: Tensor, weight: Tensor) -> Tensor:
    """The result is a transposed view."""
    padded = functional.conv1d(x.mT, weight[:, None], padding=weight.shape[1] - 1, groups=len(weight))
    return functional.silu(padded[..., : x.shape[1]]).mT


def fla(x: Tensor, weight: Tensor) -> Any:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, weight, activation="silu")[0]


_fla_peer = partial(gpu_peer, requires="fla.modules.causal_conv1d:causal_conv1d")
_on_gluon = mock.patch.dict(os.environ, FLA_CONV_GLUON="1")

causal_conv1d = Suite(
    "causal_conv1d",
    dims=["B", "T", "C", "W"],
    shapes=[(2, 4096, 8192, 4), (16, 1024, 8192, 4), (1, 32768, 8192, 4)],
    cpu_shapes=[(1, 1024, 2048, 4)],
    case=make_case,
    reference=lambda **inputs: reference.causal_conv1d(**inputs).out,
    variants=[
        *our_variants(arcweld.causal_conv1d, "x"),
        *pytorch_peers(eager),
        _fla_peer("fla", fla),
        _fla_peer("fla-tuned", _on_gluon(fla), backward=_on_gluon(autograd_backward)),
    ],
)
