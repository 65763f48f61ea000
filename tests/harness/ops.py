"""The ops that go through the shared hazards."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import arcweld
from harness.calls import Call


@dataclass(frozen=True)
class Op:
    name: str
    make: Callable[..., Call]
    """`make(device, dtype, *, rows, seed, **sizes)`, where `rows` is the leading dimensions."""
    row_arguments: tuple[str, ...]
    """The tensors that have those leading dimensions."""
    parameters: tuple[str, ...]
    """What stays fp32 under autocast."""
    tile_edges: dict[str, tuple[int, ...]]
    """For each size, the edges of every back end's tiles."""
    huge: dict
    """Sizes at which a row argument has more than 2**31 elements."""
    layout_picks_kernel: tuple[str, ...] = ()
    """Tensors whose layout may send the op to another CUDA kernel, and so change the rounding."""


def head_call(device, dtype=torch.bfloat16, *, rows=(3, 50), width=72, vocab=517, seed=0, deviation=3.0, bias=True):
    """A head whose logits have the given deviation. Every seventh token is ignored."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape, dtype):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    tensors = {
        "hidden": normal(*rows, width, dtype=dtype),
        "weight": normal(vocab, width, dtype=dtype).mul_(deviation / max(width, 1) ** 0.5),
        "target": torch.randint(vocab, rows, generator=generator, device=device),
    }
    tensors["target"].view(-1)[3::7] = -100
    if bias:
        tensors["bias"] = normal(vocab, dtype=dtype)
    differentiable = tuple(name for name in tensors if name != "target")
    upstream = normal(*rows, dtype=torch.float32)
    return Call(arcweld.linear_logp, arcweld.reference.linear_logp, tensors, differentiable, upstream)


OPS = [
    Op(
        "linear_logp",
        head_call,
        row_arguments=("hidden", "target"),
        parameters=("weight", "bias"),
        # The tokens are counted after one in seven has been left out, so each edge appears twice.
        tile_edges={
            "rows": (64, 75, 128, 149, 256, 299, 4096),
            "width": (16, 32, 64, 128, 256),
            "vocab": (8, 64, 128, 192, 256, 384, 2048),
        },
        huge={"rows": (2**19 + 1,), "width": 4096, "vocab": 64},
        layout_picks_kernel=("weight",),
    ),
]
