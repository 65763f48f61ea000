"""The head's two registered ops, and their backward ops."""

import math
from functools import partial

import torch
from torch import Tensor

from arcweld._library import CONSTANTS, Allocator, Args, Op, call_native
from arcweld._softmax.collectives import run_over_shards, sum_over_ranks_
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss
from arcweld._softmax.shard import SHARD_SCHEMA
from arcweld._softmax.tokens import (
    LOGIT_SCHEMA,
    STATS_SCHEMA,
    STATS_UPSTREAM_SCHEMA,
    check_tokens,
    per_token,
    stats_allocators,
)

_HEAD = (
    f"Tensor hidden, Tensor weight, Tensor target, Tensor? bias, {LOGIT_SCHEMA}, {SHARD_SCHEMA}, bool sums_hidden_grad"
)
_LOSS = f"Scalar label_smoothing, Scalar z_loss, {REDUCTION_SCHEMA}"
_STATE = "Tensor saved, Tensor? kept_logits, Tensor? kept_notes"
_KEPT_GROUP = CONSTANTS["KeptLogits::kGroup"]


def _allocate_kept(args: Args, *, per_group: int, extra: int, dtype: torch.dtype) -> Tensor | None:
    hidden: Tensor = args["hidden"]
    if not args["keeps"] or args["weight"].ndim != 2:
        return None
    groups = (args["weight"].shape[0] + _KEPT_GROUP - 1) // _KEPT_GROUP
    return hidden.new_empty((math.prod(hidden.shape[:-1]), groups * per_group + extra), dtype=dtype)


_STATE_ALLOCATORS: dict[str, Allocator] = {
    "saved": per_token("hidden", CONSTANTS["HeadState::kSavedFloats"]),
    "kept_logits": partial(_allocate_kept, per_group=_KEPT_GROUP, extra=0, dtype=torch.float16),
    "kept_notes": partial(_allocate_kept, per_group=1, extra=CONSTANTS["KeptLogits::kExtraNotes"], dtype=torch.float32),
}


def _run_backward(function: str, args: Args) -> None:
    grad_hidden = args["grad_hidden"]
    if grad_hidden is None or not args["sums_hidden_grad"]:
        call_native(function, args)
        return
    # The ranks' terms can cancel, so they are summed before they are rounded.
    total = torch.empty_like(grad_hidden, dtype=torch.float32)
    call_native(function, args | {"grad_hidden": total})
    sum_over_ranks_(total, args["group"])
    grad_hidden.copy_(total)


def _define(name: str, *, options: str, results: str, allocators: dict[str, Allocator], backward: str) -> Op:
    """`options` and `backward` are what each pass takes beside the head and its state."""
    return Op(
        f"{name}({_HEAD}, bool keeps, {options}) -> ({results}, {_STATE})",
        results=allocators | _STATE_ALLOCATORS,
        run=lambda args: run_over_shards(name, args, args["hidden"]),
        check=lambda op, args: check_tokens(op, args, len(args["weight"])),
        backward=Op(
            f"{name}_backward({_HEAD}, {_STATE}, {backward}, bool wants_grad_hidden, bool wants_grad_weight,"
            " bool wants_grad_bias) -> (Tensor? grad_hidden, Tensor? grad_weight, Tensor? grad_bias)",
            run=partial(_run_backward, f"{name}_backward"),
        ),
    )


token_stats_op = _define(
    "linear_token_stats",
    options="str op, bool wants_lse, bool wants_entropy, bool wants_argmax",
    results=STATS_SCHEMA,
    allocators=stats_allocators("hidden"),
    backward=STATS_UPSTREAM_SCHEMA,
)
cross_entropy_op = _define(
    "linear_cross_entropy",
    options=_LOSS,
    results="Tensor loss",
    allocators={"loss": lambda args: allocate_loss(args, args["hidden"], args["hidden"].shape[:-1])},
    backward=f"{_LOSS}, Tensor grad_loss",
)
