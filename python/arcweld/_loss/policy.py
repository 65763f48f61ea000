"""The clipped policy-gradient loss on log-probs, and what `grpo_loss` shares with it."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import OPTIONAL_TENSOR, TENSOR, require
from arcweld._library import Allocator, Args, Op, like
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss, mask_argument, reduction_arguments
from arcweld._softmax.tokens import as_float32, broadcast_to_tokens

# What `sample_arguments` returns, and the objective's options.
POLICY_SCHEMA = (
    "Tensor old_logp, Tensor advantages, Tensor? ref_logp, Tensor? weights, "
    "str clip, Scalar eps_low, Scalar eps_high, Scalar? dual_clip, Scalar kl_coef"
)
METRICS_SCHEMA = "Tensor clip_fraction, Tensor? kl"


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyLoss:
    """A policy loss and its metrics, all in float32. Only `loss` is differentiable.

    Attributes:
        loss: A scalar, or one for each token with `reduction="none"`.
        logp: Each token's log-probability, and 0 for a masked token.
        clip_fraction: The share of the unmasked tokens whose gradient the clip removed, or in CISPO whose ratio it
            changed.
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
    cu_seqlens: Tensor | None = None,
    clip: str = "ppo",
    eps_low: float = 0.2,
    eps_high: float = 0.2,
    dual_clip: float | None = None,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    weights: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
) -> PolicyLoss:
    """The clipped policy-gradient loss of PPO, GRPO, GSPO and CISPO, from log-probs such as `linear_logp`'s.

        r = exp(logp - old_logp)        d = ref_logp - logp
        loss = -weights * min(r * A, clamp(r, 1 - eps_low, 1 + eps_high) * A) + kl_coef * (exp(d) - d - 1)

    Args:
        logp: `[...]`, in any float dtype. The only argument that gets a gradient.
        old_logp: `[...]`, under the policy that drew the tokens.
        advantages: A. It has the rank of `logp` and broadcasts to it: `[B, 1]` gives one for each sequence.
        mask: `[...]`, in any dtype. A token where it is 0 gives 0 in every result, whatever its inputs hold.
        level: With "sequence", every token takes the ratio `exp(mean(logp - old_logp))`, where the mean is over the
            unmasked tokens along the last dimension. That is GSPO.
        cu_seqlens: `[sequences + 1]`, int32 or int64, for packed sequences at that level: the i-th is tokens
            `cu_seqlens[i]` to `cu_seqlens[i + 1]` of the flattened `logp`. They must cover every unmasked token.
        clip: "ppo" for the formula above. With "cispo" its first term is
            `-weights * clamp(r, 1 - eps_low, 1 + eps_high).detach() * A * logp`.
        eps_low: At least 0. A ratio exactly on a bound passes gradient.
        eps_high: At least 0.
        dual_clip: Above 1, and only for "ppo". Where A < 0, the ratio is also clipped above it.
        ref_logp: `[...]`, under the reference policy.
        kl_coef: At least 0. Anything more needs `ref_logp`.
        weights: Broadcasts as `advantages` does.
        reduction: "none", "sum" or "mean". It is over the tokens at either level.
        divisor: What "mean" divides by, as a number or a scalar on the device. By default, the unmasked tokens.
    """
    op = "policy_loss"
    require(op, TENSOR, logp=logp)
    results = _forward(
        logp=as_float32(op, "logp", logp),
        mask=mask_argument(op, mask),
        level=level,
        cu_seqlens=cu_seqlens,
        **sample_arguments(op, logp.shape, old_logp, advantages, ref_logp, weights),
        clip=clip,
        eps_low=eps_low,
        eps_high=eps_high,
        dual_clip=dual_clip,
        kl_coef=kl_coef,
        **reduction_arguments(op, reduction, divisor),
    )
    return policy_loss_from(results, results["masked_logp"])


def policy_loss_from(results: Args, logp: Tensor) -> PolicyLoss:
    return PolicyLoss(loss=results["loss"], logp=logp, clip_fraction=results["clip_fraction"], kl=results["kl"])


def sample_arguments(
    op: str,
    tokens: tuple[int, ...],
    old_logp: Tensor,
    advantages: Tensor,
    ref_logp: Tensor | None,
    weights: Tensor | None,
) -> Args:
    """The tensors of `POLICY_SCHEMA`: detached, in float32, and broadcast to the shape `tokens`."""
    require(op, TENSOR, old_logp=old_logp, advantages=advantages)
    require(op, OPTIONAL_TENSOR, ref_logp=ref_logp, weights=weights)

    def broadcast(name: str, tensor: Tensor) -> Tensor:
        return broadcast_to_tokens(op, name, as_float32(op, name, tensor), tokens)

    return {
        "old_logp": as_float32(op, "old_logp", old_logp.detach()),
        "advantages": broadcast("advantages", advantages),
        "ref_logp": None if ref_logp is None else as_float32(op, "ref_logp", ref_logp.detach()),
        "weights": None if weights is None else broadcast("weights", weights),
    }


def _allocate_metric(args: Args) -> Tensor:
    old_logp: Tensor = args["old_logp"]
    return old_logp.new_empty(())


def _check_sequences(_op: str, args: Args) -> None:
    """The CPU refuses bad offsets."""
    if args["cu_seqlens"] is not None:
        given = {name: args[name] for name in _forward.declared.arguments}
        _forward(**{name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in given.items()})


METRIC_ALLOCATORS: dict[str, Allocator] = {
    "clip_fraction": _allocate_metric,
    "kl": lambda args: None if args["ref_logp"] is None else _allocate_metric(args),
}
_PROBLEM = f"Tensor logp, Tensor? mask, str level, Tensor? cu_seqlens, {POLICY_SCHEMA}, {REDUCTION_SCHEMA}"
_forward = Op(
    f"policy_loss({_PROBLEM}) -> (Tensor loss, Tensor masked_logp, {METRICS_SCHEMA})",
    results={
        "loss": lambda args: allocate_loss(args, args["logp"], args["logp"].shape),
        "masked_logp": like("logp"),
        **METRIC_ALLOCATORS,
    },
    check=_check_sequences,
    backward=Op(f"policy_loss_backward({_PROBLEM}, Tensor grad_loss) -> Tensor grad_logp"),
)
