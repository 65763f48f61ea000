"""Each token's statistics, and the arguments that each token has of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import NUMBER, require
from arcweld._modes import is_checked
from arcweld._native import native


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenStats:
    """Each token's statistics, in the shape of `target`. An ignored token has 0 in the floats, and -1 in `argmax`.

    Attributes:
        logp: The target's log-probability, in float32.
        lse: The logarithm of the softmax's denominator, in float32.
        entropy: In nats, in float32. None unless it was asked for.
        argmax: The likeliest token, and the lowest on ties, in int64. None unless it was asked for.
    """

    logp: Tensor
    lse: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None


# So that wrappers such as FSDP find the tensors in a module's result.
_pytree.register_dataclass(TokenStats)


def split_temperature(op: str, temperature: float | Tensor, target: Tensor) -> tuple[float, Tensor | None]:
    """The temperature that all tokens share, and each token's own, in float32 and in the shape of `target`."""
    if not isinstance(temperature, Tensor):
        require(op, ("a number or a tensor", NUMBER[1]), temperature=temperature)
        return temperature, None
    if not temperature.is_floating_point():
        raise TypeError(f"{op}: temperature must have a float dtype, but is {temperature.dtype}")
    sizes = zip(reversed(temperature.shape), reversed(target.shape), strict=False)
    if temperature.ndim > target.ndim or any(own != 1 and own != wanted for own, wanted in sizes):
        raise ValueError(
            f"{op}: temperature must broadcast to target's shape {list(target.shape)}, "
            f"but has shape {list(temperature.shape)}"
        )
    return 1.0, temperature.detach().to(torch.float32).expand(target.shape)


def check_tokens(op: str, target: Tensor, temperatures: Tensor | None, ignore_index: int, vocab: int) -> None:
    """What `checked()` adds on a GPU."""
    if target.is_cuda and is_checked():
        native.check_tokens(op, target.cpu(), None if temperatures is None else temperatures.cpu(), ignore_index, vocab)
