"""The clipped policy-gradient loss on log-probs, and what `grpo_loss` shares with it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import NUMBER, OPTIONAL_TENSOR, TENSOR, require

# What `policy_arguments` returns, as part of an op's schema.
POLICY_SCHEMA = (
    "Tensor old_logp, Tensor advantages, Tensor? ref_logp, Tensor? weights, "
    "float eps_low, float eps_high, float kl_coef"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyLoss:
    """A policy loss and its metrics, all in float32. Only `loss` is differentiable.

    Attributes:
        loss: A scalar, or one for each token with `reduction="none"`.
        logp: Each token's log-probability, and 0 for a masked token.
        clip_fraction: The share of the unmasked tokens whose gradient the clip removed.
        kl: The mean of `exp(d) - d - 1` over the unmasked tokens, with `d = ref_logp - logp`. None without `ref_logp`.
    """

    loss: Tensor
    logp: Tensor
    clip_fraction: Tensor
    kl: Tensor | None = None


# So that wrappers such as FSDP find the tensors in a module's result.
_pytree.register_dataclass(PolicyLoss)


def policy_arguments(
    op: str,
    tokens: tuple[int, ...],
    old_logp: Tensor,
    advantages: Tensor,
    ref_logp: Tensor | None,
    weights: Tensor | None,
    eps_low: float,
    eps_high: float,
    kl_coef: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, float, float, float]:
    """The arguments of `POLICY_SCHEMA`: detached, in float32, and broadcast to the shape `tokens`."""
    require(op, TENSOR, old_logp=old_logp, advantages=advantages)
    require(op, OPTIONAL_TENSOR, ref_logp=ref_logp, weights=weights)
    require(op, NUMBER, eps_low=eps_low, eps_high=eps_high, kl_coef=kl_coef)
    return (
        _as_float32(op, "old_logp", old_logp.detach()),
        _broadcast(op, "advantages", advantages, tokens),
        None if ref_logp is None else _as_float32(op, "ref_logp", ref_logp.detach()),
        None if weights is None else _broadcast(op, "weights", weights, tokens),
        eps_low,
        eps_high,
        kl_coef,
    )


def _as_float32(op: str, name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"{op}: {name} must have a float dtype, but is {tensor.dtype}")
    return tensor.to(torch.float32)


def _broadcast(op: str, name: str, tensor: Tensor, tokens: tuple[int, ...]) -> Tensor:
    """The ranks must match: `[B]` against `[B, T]` would line up with the wrong dimension whenever B equals T."""
    sizes = zip(tensor.shape, tokens, strict=False)
    if tensor.ndim != len(tokens) or any(own != 1 and own != wanted for own, wanted in sizes):
        raise ValueError(
            f"{op}: {name} must have the rank of the tokens' shape {list(tokens)} and broadcast to it, "
            f"but has shape {list(tensor.shape)}"
        )
    return _as_float32(op, name, tensor.detach()).expand(tokens)
