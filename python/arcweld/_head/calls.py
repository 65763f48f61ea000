"""What the head's registered ops share: their first arguments, their buffers, and the collectives round C++."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from arcweld._library import allocate_gradient, prepare_call
from arcweld._softmax.collectives import gather_summaries, new_summaries, sum_over_ranks_
from arcweld._softmax.tokens import check_tokens

Tensors = tuple[Tensor | None, ...]

PROBLEM_SCHEMA = (
    "Tensor hidden, Tensor weight, Tensor target, Tensor? bias, Tensor? temperatures, float temperature, "
    "float logit_scale, float? softcap, int ignore_index, int vocab_start, int? vocab_size, str? group, "
    "bool sums_hidden_grad, bool keeps"
)
STATE_SCHEMA = "Tensor saved, Tensor? kept_logits, Tensor? kept_notes"
STATE_SIZE = 3

_SAVED_FLOATS = 4
_KEPT_GROUP = 64


class Problem(NamedTuple):
    """The arguments of `PROBLEM_SCHEMA`."""

    hidden: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    temperatures: Tensor | None
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int
    vocab_start: int
    vocab_size: int | None
    # The rest never reach C++.
    group: str | None
    sums_hidden_grad: bool
    keeps: bool


_FOR_NATIVE = Problem._fields.index("group")


def split_problem(args: tuple[Any, ...]) -> tuple[Problem, tuple[Any, ...]]:
    size = len(Problem._fields)
    return Problem(*args[:size]), args[size:]


def allocate_state(problem: Problem) -> Tensors:
    hidden, weight = problem.hidden, problem.weight
    saved = hidden.new_empty((*hidden.shape[:-1], _SAVED_FLOATS), dtype=torch.float32)
    if not problem.keeps or weight.ndim != 2:  # C++ will refuse such a weight by name.
        return saved, None, None
    tokens, groups = saved.numel() // _SAVED_FLOATS, (weight.shape[0] + _KEPT_GROUP - 1) // _KEPT_GROUP
    logits = hidden.new_empty((tokens, groups * _KEPT_GROUP), dtype=torch.float16)
    return saved, logits, saved.new_empty((tokens, groups + 2))


def run_forward(op: str, function: str, problem: Problem, state: Tensors, *rest: Any) -> None:
    """Calls the C++ `function` on behalf of the public `op`. With a shard that is twice, round the one collective."""
    first = (*problem[:_FOR_NATIVE], *state)
    own = None if problem.group is None else new_summaries(problem.hidden, problem.hidden.shape[:-1].numel())
    call = prepare_call(function, *first, own, None, *rest)
    vocab = len(problem.weight) if problem.vocab_size is None else problem.vocab_size
    check_tokens(op, problem.target, problem.temperatures, problem.ignore_index, vocab)
    call()
    if own is not None and problem.group is not None:
        prepare_call(function, *first, None, gather_summaries(own, problem.group), *rest)()


def allocate_gradients(*args: Any) -> Tensors:
    """The last argument says which of the three are needed."""
    problem, (*_, needed) = split_problem(args)
    return tuple(map(allocate_gradient, (problem.hidden, problem.weight, problem.bias), needed))


def run_backward(function: str, gradients: Tensors, *args: Any) -> None:
    """`args` are the problem, forward's state, the function's own arguments, and which gradients are needed."""
    problem, rest = split_problem(args)
    first = (*problem[:_FOR_NATIVE], *rest[:STATE_SIZE], None, None, *rest[STATE_SIZE:-1])
    grad_hidden, *others = gradients
    if grad_hidden is None or problem.group is None or not problem.sums_hidden_grad:
        prepare_call(function, *first, *gradients)()
        return
    # The ranks' terms can cancel, so they are summed before they are rounded.
    total = torch.empty_like(grad_hidden, dtype=torch.float32)
    prepare_call(function, *first, total, *others)()
    sum_over_ranks_(total, problem.group)
    grad_hidden.copy_(total)
