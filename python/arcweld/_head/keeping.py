"""What forward keeps for backward: nothing, its logits, or the gradients themselves."""

import math

import torch
from torch import Tensor

from arcweld._arguments import BOOL, INTEGER, needs_gradient, optional, require
from arcweld._head.chunks import BUDGET, NO_CHUNKS, chunk_arguments
from arcweld._library import CONSTANTS, Allocator, Args

KEPT_SCHEMA = "Tensor? kept_logits, Tensor? kept_notes"

_GROUP = CONSTANTS["KeptLogits::kGroup"]
_EXTRA_NOTES = CONSTANTS["KeptLogits::kExtraNotes"]


def keeping_arguments(
    op: str,
    recompute: bool | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    vocab: int,
    upstream: str,
    max_kept_tokens: int | None = None,
    teacher_hidden: Tensor | None = None,
    keeps_float32: bool = False,
) -> Args:
    """The fewest products that `recompute` allows.

    Args:
        vocab: The weight's rows or, under a shard, the most that any rank has, so that all ranks choose alike.
        upstream: What may arrive: "scalar" for a reduced loss, "token" for one number a token, or "several".
        teacher_hidden: Says that a teacher's logits are kept beside the head's own.
        keeps_float32: Says that they aren't rounded, whatever the inputs are.
    """
    require(op, optional(BOOL), recompute=recompute)
    require(op, optional(INTEGER), max_kept_tokens=max_kept_tokens)
    if max_kept_tokens is not None and max_kept_tokens < 1:
        raise ValueError(f"{op}: max_kept_tokens must be positive, but is {max_kept_tokens}")
    nothing = NO_CHUNKS | {"keeps": False, "foresees": False}
    if recompute or not needs_gradient(hidden, weight, bias) or hidden.ndim == 0:
        return nothing
    dtype = _kept_dtype(hidden, keeps_float32)
    is_rounded = dtype == torch.float16
    trains_bias = bias is not None and bias.requires_grad
    if recompute is None and is_rounded and bias is not None and trains_bias and bias.dtype == torch.float32:
        return nothing  # Its gradient would show the kept logits' rounding.

    tokens, width = math.prod(hidden.shape[:-1]), hidden.shape[-1]
    token_bytes = _groups(vocab, teacher_hidden) * (_GROUP * dtype.itemsize + 4) + 4 * _EXTRA_NOTES
    may_keep = (recompute is False and is_rounded) or fits(tokens * token_bytes, vocab, width)
    may_keep = may_keep and (max_kept_tokens is None or tokens <= max_kept_tokens)
    if weight.requires_grad or trains_bias:
        in_chunks = upstream == "scalar" and not may_keep
    else:
        # The hidden states' gradient takes less room than the logits, but serves only the first result.
        in_chunks = not may_keep or (upstream != "several" and recompute is None)
    if not in_chunks:
        return nothing | {"keeps": bool(may_keep), "foresees": upstream == "scalar" and not trains_bias}
    # A chunk also has its hidden states twice, and their gradient twice in float32.
    token_bytes += 2 * (hidden.element_size() + 4) * width
    budget = BUDGET
    if teacher_hidden is not None:
        token_bytes += 2 * teacher_hidden.element_size() * math.prod(teacher_hidden.shape[-1:])
        # These chunks are half as long, and each adds to the totals. So they borrow the room of the rounded gradient.
        budget += weight.element_size() * vocab * width if weight.requires_grad else 0
    most_tokens = budget // token_bytes if max_kept_tokens is None else min(budget // token_bytes, max_kept_tokens)
    return nothing | chunk_arguments(most_tokens, hidden, weight, bias) | {"foresees": not trains_bias}


def fits(kept_bytes: int, vocab: int, width: int) -> bool:
    """Logits that are kept whole need no float32 gradient of the weight, and may have its room."""
    return kept_bytes <= BUDGET + 4 * vocab * width


def _groups(vocab: int, teacher_hidden: Tensor | None) -> int:
    return (vocab + _GROUP - 1) // _GROUP * (1 if teacher_hidden is None else 2)


def _kept_dtype(hidden: Tensor, keeps_float32: bool) -> torch.dtype:
    return torch.float16 if hidden.is_cuda and hidden.element_size() == 2 and not keeps_float32 else torch.float32


def _allocate(args: Args, per_group: int, extra: int, dtype: torch.dtype) -> Tensor | None:
    hidden: Tensor = args["hidden"]
    if not args["keeps"] or args["weight"].ndim != 2:
        return None
    columns = _groups(args["weight"].shape[0], args.get("teacher_hidden")) * per_group + extra
    return hidden.new_empty((math.prod(hidden.shape[:-1]), columns), dtype=dtype)


KEPT_ALLOCATORS: dict[str, Allocator] = {
    "kept_logits": lambda args: _allocate(
        args, _GROUP, 0, _kept_dtype(args["hidden"], args.get("keeps_float32", False))
    ),
    "kept_notes": lambda args: _allocate(args, 1, _EXTRA_NOTES, torch.float32),
}


def with_room_to_keep(args: Args) -> Args:
    return args | {name: allocate(args | {"keeps": True}) for name, allocate in KEPT_ALLOCATORS.items()}


def in_kept_form(args: Args) -> Args:
    """Has bfloat16 logits kept as their own gradient, if forward `foresees` that.

    This is chosen as the op runs, since a compiled graph may not know `label_smoothing`.
    """
    hidden, kept = args["hidden"], args["kept_logits"]
    if kept is None or not args["foresees"] or args.get("label_smoothing", 0) != 0:
        return args
    return args | {"kept_logits": kept.view(hidden.dtype)} if hidden.is_cuda else args
