"""The head's two registered ops, and their derivatives. Each returns its results and then its state."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arcweld._head.calls import (
    PROBLEM_SCHEMA,
    STATE_SCHEMA,
    STATE_SIZE,
    Tensors,
    allocate_gradients,
    allocate_state,
    run_backward,
    run_forward,
    split_problem,
)
from arcweld._library import define_op, restore_arguments, save_arguments
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss

_LOSS_SCHEMA = f"float label_smoothing, float z_loss, {REDUCTION_SCHEMA}"


def _allocate_stats(*args: Any) -> Tensors:
    problem, (_, *asked) = split_problem(args)
    dtypes = (torch.float32, torch.float32, torch.float32, torch.int64)
    results = (
        problem.hidden.new_empty(problem.hidden.shape[:-1], dtype=dtype) if is_asked else None
        for dtype, is_asked in zip(dtypes, (True, *asked), strict=True)
    )
    return *results, *allocate_state(problem)


def _run_stats(outputs: Tensors, *args: Any) -> None:
    problem, (op, *_) = split_problem(args)
    run_forward(op, "linear_token_stats", problem, outputs[-STATE_SIZE:], op, *outputs[:-STATE_SIZE])


def _allocate_loss(*args: Any) -> Tensors:
    problem, (_, _, reduction, *_) = split_problem(args)
    return allocate_loss(problem.hidden, problem.hidden.shape[:-1], reduction), *allocate_state(problem)


def _run_loss(outputs: Tensors, *args: Any) -> None:
    problem, options = split_problem(args)
    run_forward("linear_cross_entropy", "linear_cross_entropy", problem, outputs[1:], *options, outputs[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    state = output[-STATE_SIZE:]
    ctx.mark_non_differentiable(*(tensor for tensor in state if tensor is not None))
    ctx.set_materialize_grads(False)
    save_arguments(ctx, *state, *inputs)


def _differentiate(backward: Callable[..., Tensors], ctx: Any, upstream: Tensors, *, with_options: bool) -> Tensors:
    unneeded = (None,) * len(ctx.needs_input_grad)
    if all(gradient is None for gradient in upstream):
        return unneeded
    saved = restore_arguments(ctx)
    problem, options = split_problem(saved[STATE_SIZE:])
    for_hidden, for_weight, _, for_bias, *_ = ctx.needs_input_grad
    grad_hidden, grad_weight, grad_bias = backward(
        *problem, *saved[:STATE_SIZE], *(options if with_options else ()), *upstream, [for_hidden, for_weight, for_bias]
    )
    return grad_hidden, grad_weight, None, grad_bias, *unneeded[4:]


def _differentiate_stats(ctx: Any, *upstream: Tensor | None) -> Tensors:
    return _differentiate(_stats_backward, ctx, upstream[:3], with_options=False)


def _differentiate_loss(ctx: Any, *upstream: Tensor | None) -> Tensors:
    return _differentiate(_loss_backward, ctx, upstream[:1], with_options=True)


def _define_backward(name: str, own_schema: str) -> Callable[..., Tensors]:
    return define_op(
        f"{name}({PROBLEM_SCHEMA}, {STATE_SCHEMA}, {own_schema}, bool[3] needed)"
        " -> (Tensor? grad_hidden, Tensor? grad_weight, Tensor? grad_bias)",
        allocate=allocate_gradients,
        run=partial(run_backward, name),
    )


token_stats_op = define_op(
    f"linear_token_stats({PROBLEM_SCHEMA}, str op, bool wants_lse, bool wants_entropy, bool wants_argmax)"
    f" -> (Tensor logp, Tensor? lse, Tensor? entropy, Tensor? argmax, {STATE_SCHEMA})",
    allocate=_allocate_stats,
    run=_run_stats,
    setup_context=_save,
    backward=_differentiate_stats,
)
cross_entropy_op = define_op(
    f"linear_cross_entropy({PROBLEM_SCHEMA}, {_LOSS_SCHEMA}) -> (Tensor loss, {STATE_SCHEMA})",
    allocate=_allocate_loss,
    run=_run_loss,
    setup_context=_save,
    backward=_differentiate_loss,
)
_stats_backward = _define_backward(
    "linear_token_stats_backward", "Tensor? grad_logp, Tensor? grad_lse, Tensor? grad_entropy"
)
_loss_backward = _define_backward("linear_cross_entropy_backward", f"{_LOSS_SCHEMA}, Tensor grad_loss")
