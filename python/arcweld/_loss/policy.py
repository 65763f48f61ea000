"""The clipped policy-gradient loss on log-probs, and what `grpo_loss` shares with it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import NUMBER, OPTIONAL_TENSOR, STRING, TENSOR, require
from arcweld._library import allocate_like, define_op, prepare_call, restore_arguments, save_arguments
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss, mask_argument, reduction_arguments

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


def policy_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    level: str = "token",
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    weights: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
) -> PolicyLoss:
    """The clipped policy-gradient loss of PPO, GRPO and GSPO, from log-probs such as `linear_logp`'s.

        r = exp(logp - old_logp)        d = ref_logp - logp
        loss = -weights * min(r * A, clamp(r, 1 - eps_low, 1 + eps_high) * A) + kl_coef * (exp(d) - d - 1)

    Args:
        logp: `[...]`, in any float dtype. The only argument that gets a gradient.
        old_logp: `[...]`, under the policy that drew the tokens.
        advantages: A. It has the rank of `logp` and broadcasts to it: `[B, 1]` gives one for each sequence.
        mask: `[...]`, in any dtype. A token where it is 0 gives 0 in every result, whatever its inputs hold.
        level: With "sequence", every token takes the ratio `exp(mean(logp - old_logp))`, where the mean is over the
            unmasked tokens along the last dimension. That is GSPO.
        eps_low: At least 0. A ratio exactly on a bound passes gradient.
        eps_high: At least 0.
        ref_logp: `[...]`, under the reference policy.
        kl_coef: At least 0. Anything more needs `ref_logp`.
        weights: Broadcasts as `advantages` does.
        reduction: "none", "sum" or "mean". It is over the tokens at either level.
        divisor: What "mean" divides by, as a number or a scalar on the device. By default, the unmasked tokens.
    """
    op = "policy_loss"
    require(op, TENSOR, logp=logp)
    require(op, STRING, level=level)
    if level not in ("token", "sequence"):
        raise ValueError(f"{op}: level must be 'token' or 'sequence', but is '{level}'")
    loss, masked_logp, clip_fraction, kl = _forward(
        _as_float32(op, "logp", logp),
        mask_argument(op, mask),
        level == "sequence",
        *policy_arguments(op, logp.shape, old_logp, advantages, ref_logp, weights, eps_low, eps_high, kl_coef),
        *reduction_arguments(op, reduction, divisor),
    )
    return PolicyLoss(loss=loss, logp=masked_logp, clip_fraction=clip_fraction, kl=kl)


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


_PROBLEM = f"Tensor logp, Tensor? mask, bool by_sequence, {POLICY_SCHEMA}, {REDUCTION_SCHEMA}"
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor | None]


def _allocate_forward(*problem: Any) -> _Outputs:
    logp, _mask, _by_sequence, _old_logp, _advantages, ref_logp, *_, reduction, _divisor, _divisor_tensor = problem
    loss = allocate_loss(logp, logp.shape, reduction)
    return loss, logp.new_empty(logp.shape), logp.new_empty(()), None if ref_logp is None else logp.new_empty(())


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    ctx.mark_non_differentiable(*(metric for metric in output[1:] if metric is not None))
    ctx.set_materialize_grads(False)
    save_arguments(ctx, *inputs)


def _differentiate(ctx: Any, grad_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    problem = restore_arguments(ctx)
    return None if grad_loss is None else _backward(*problem, grad_loss), *(None for _ in problem[1:])


_forward = define_op(
    f"policy_loss({_PROBLEM}) -> (Tensor loss, Tensor masked_logp, Tensor clip_fraction, Tensor? kl)",
    allocate=_allocate_forward,
    run=lambda outputs, *problem: prepare_call("policy_loss", *problem, *outputs)(),
    setup_context=_save_for_backward,
    backward=_differentiate,
)
_backward = define_op(
    f"policy_loss_backward({_PROBLEM}, Tensor grad_loss) -> Tensor",
    allocate=allocate_like,
    run=lambda grad_logp, *args: prepare_call("policy_loss_backward", *args, grad_logp)(),
)
