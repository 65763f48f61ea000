"""Rotary embeddings."""

import torch
from torch import Tensor


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`arcweld.rotary`, in the wider of the dtypes of `x` and the tables."""
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos.detach().unsqueeze(-2), sin.detach().unsqueeze(-2)
    pairs = cos.shape[-1]
    rotated, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    x1, x2 = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else (rotated[..., :pairs], rotated[..., pairs:])
    y = torch.stack([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1 if interleaved else -2)
    return torch.cat([y.reshape(rotated.shape).to(x.dtype), rest], dim=-1)


def rotary_(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`arcweld.rotary_` through a copy."""
    return x.copy_(rotary(x, cos, sin, positions=positions, interleaved=interleaved))
