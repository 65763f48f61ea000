"""Rotary embeddings of whole heads, paired by halves, with tables in the dtype of `x` as transformers has them."""

from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import gpu_peer, liger_peer, pytorch_peers

BASE = 10_000


def make_tables(tokens: int, size: int, *, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = BASE ** -(torch.arange(size // 2, device=device) / (size // 2))
    angles = torch.arange(tokens, device=device)[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def make_case(tokens: int, heads: int, size: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    x = torch.randn(1, tokens, heads, size, dtype=dtype, device=device)
    cos, sin = make_tables(tokens, size, dtype=dtype, device=device)
    read = x.nbytes + cos.nbytes + sin.nbytes
    return Case(
        inputs={"x": x.requires_grad_(), "cos": cos, "sin": sin},
        upstream=torch.randn_like(x),
        forward=Work(read=read, written=x.nbytes),
        forward_backward=Work(read=2 * read, written=2 * x.nbytes),
    )


def eager_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def liger_rotary(x: Tensor, cos: Tensor, sin: Tensor, key: Tensor) -> Any:
    """Liger rotates queries and keys in one call, and needs at least one head of each."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    return LigerStridedRopeFunction.apply(x, key, cos, sin, None, 1)[0]


def liger_rotary_in_place(x: Tensor, cos: Tensor, sin: Tensor, key: Tensor) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_rope(x.transpose(1, 2), key.transpose(1, 2), cos, sin, rotary_dim=x.shape[-1])[0].transpose(1, 2)


def one_key_head(x: Tensor, **_: Tensor) -> dict[str, Tensor]:
    return {"key": x[:, :, :1].clone()}


rotary = Suite(
    "rotary",
    dims=["S", "heads", "D"],
    shapes=[(4096, 32, 128), (8192, 32, 128), (4096, 64, 128), (4096, 8, 128)],
    cpu_shapes=[(1024, 32, 128)],
    case=make_case,
    reference=reference.rotary,
    variants=[
        Variant("arcweld", arcweld.rotary),
        # Forward only, since a case's `x` is a leaf.
        Variant("arcweld-in-place", arcweld.rotary_, backward=None),
        *pytorch_peers(eager_rotary),
        gpu_peer(
            "liger", liger_rotary, prepare=one_key_head, requires="liger_kernel.ops.rope:LigerStridedRopeFunction"
        ),
        liger_peer("liger-in-place", liger_rotary_in_place, prepare=one_key_head),
    ],
)
