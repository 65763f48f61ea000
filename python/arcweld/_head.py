"""The head: log-probs from hidden states, without the logits."""

from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import INTEGER, NUMBER, OPTIONAL_NUMBER, OPTIONAL_TENSOR, TENSOR, autocast_operand, require
from arcweld._library import define_op, prepare_call
from arcweld._modes import is_checked
from arcweld._native import native


def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Each token's log-probability of its target under a linear head. The logits are never stored.

        u = logit_scale * (hidden @ weight.T + bias)
        z = (softcap * tanh(u / softcap) if softcap else u) / temperature
        logp = z[target] - logsumexp(z)

    Args:
        hidden: `[..., H]`, in bfloat16, float16 or float32.
        weight: `[V, H]`, in the same dtype. Autocast casts both.
        target: `[...]`, int32 or int64. A value outside `[0, V)` raises `IndexError` on the CPU. On a GPU it gives
            NaN and no gradient, unless the call is under `arcweld.checked()`.
        bias: `[V]`, in any float dtype. `-inf` bans a token.
        temperature: Positive.
        logit_scale: Positive.
        softcap: Positive, or None for no cap.
        ignore_index: A token with this target gives 0, adds nothing to any gradient, and costs no product work.

    Returns:
        `[...]`, float32. Differentiable in `hidden`, `weight` and `bias`.
    """
    require("linear_logp", TENSOR, hidden=hidden, weight=weight, target=target)
    require("linear_logp", OPTIONAL_TENSOR, bias=bias)
    require("linear_logp", NUMBER, temperature=temperature, logit_scale=logit_scale)
    require("linear_logp", OPTIONAL_NUMBER, softcap=softcap)
    require("linear_logp", INTEGER, ignore_index=ignore_index)
    if bias is not None and bias.dtype == torch.float64:
        bias = bias.float()
    hidden, weight = autocast_operand(hidden), autocast_operand(weight)
    logp: Tensor = _forward(hidden, weight, target, bias, temperature, logit_scale, softcap, ignore_index)[0]
    return logp


_PROBLEM = (
    "Tensor hidden, Tensor weight, Tensor target, Tensor? bias, "
    "float temperature, float logit_scale, float? softcap, int ignore_index"
)
_Gradients = tuple[Tensor | None, ...]


def _allocate_forward(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens = hidden.shape[:-1]
    return hidden.new_empty(tokens, dtype=torch.float32), hidden.new_empty((*tokens, 2), dtype=torch.float32)


def _run_forward(outputs: tuple[Tensor, Tensor], *problem: Any) -> None:
    call = prepare_call("linear_logp", *problem, *outputs)
    _, weight, target, *_, ignore_index = problem
    if target.is_cuda and is_checked():
        native.check_targets("linear_logp", target.cpu(), len(weight), ignore_index)
    call()


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    hidden, weight, target, bias, *ctx.options = inputs
    _, normalizer = output
    ctx.mark_non_differentiable(normalizer)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(hidden, weight, target, bias, normalizer)


def _differentiate(ctx: Any, grad_logp: Tensor | None, _: None) -> _Gradients:
    if grad_logp is None:
        return (None,) * len(ctx.needs_input_grad)
    *tensors, normalizer = ctx.saved_tensors
    for_hidden, for_weight, _for_target, for_bias, *_for_options = ctx.needs_input_grad
    needed = [for_hidden, for_weight, for_bias]
    grad_hidden, grad_weight, grad_bias = _backward(*tensors, *ctx.options, normalizer, grad_logp, needed)
    return grad_hidden, grad_weight, None, grad_bias, *(None for _ in ctx.options)


def _allocate_backward(hidden: Tensor, weight: Tensor, _: Tensor, bias: Tensor | None, *rest: Any) -> _Gradients:
    needed = rest[-1]
    return tuple(
        tensor.new_empty(tensor.shape) if tensor is not None and is_needed else None
        for tensor, is_needed in zip((hidden, weight, bias), needed, strict=True)
    )


def _run_backward(gradients: _Gradients, *args: Any) -> None:
    prepare_call("linear_logp_backward", *args[:-1], *gradients)()


_forward = define_op(
    f"linear_logp({_PROBLEM}) -> (Tensor logp, Tensor normalizer)",
    allocate=_allocate_forward,
    run=_run_forward,
    setup_context=_save_for_backward,
    backward=_differentiate,
)
_backward = define_op(
    f"linear_logp_backward({_PROBLEM}, Tensor normalizer, Tensor grad_logp, bool[3] needed)"
    " -> (Tensor? grad_hidden, Tensor? grad_weight, Tensor? grad_bias)",
    allocate=_allocate_backward,
    run=_run_backward,
)
