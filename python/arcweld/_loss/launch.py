"""What the ops on logits share: their first arguments, what forward saves, and the losses' backward."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from arcweld._arguments import TENSOR, needs_gradient, require
from arcweld._library import CONSTANTS, Allocator, Args, Op, call_native, like
from arcweld._softmax.collectives import run_over_shards
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss
from arcweld._softmax.shard import SHARD_SCHEMA, VocabShard, local_tensor, shard_arguments
from arcweld._softmax.tokens import check_tokens, per_token

# The gradient that a forward pass wrote, by the storage of its `saved` output. The first backward pass takes it out, so
# no other can rewrite or reuse it. It isn't a saved tensor, since a compiled graph would hand that to every backward
# pass. It dies with `saved`, and a backward pass that doesn't find it recomputes it.
_unit_gradients: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
# The compiler's CUDA graphs allow no tensor that it doesn't know of, and replay no Python. So there a loss takes two
# passes. To run outside them would split the graph, which Inductor gets wrong beside any op with several results.
_ONE_PASS_TAGS = (torch.Tag.cudagraph_unsafe,)
_allocate_gradient = like("logits")


def logits_arguments(op: str, logits: Tensor, shard: VocabShard | None) -> Args:
    """The arguments that `define_logit_op` adds to a schema."""
    require(op, TENSOR, logits=logits)
    logits = local_tensor(op, "logits", logits, shard, -1)
    return {"logits": logits, **shard_arguments(op, shard, "logits", logits, -1), "wants_saved": needs_gradient(logits)}


def define_logit_op(name: str, options: str, results: str, allocators: dict[str, Allocator], **others: Any) -> Op:
    return Op(
        f"{name}(Tensor logits, {options}, {SHARD_SCHEMA}, bool wants_saved) -> ({results}, Tensor? saved)",
        results=allocators | {"saved": per_token("logits", CONSTANTS["ForBackward::kSavedFloats"])},
        check=_check_targets,
        **others,
    )


def define_loss(name: str, options: str, results: str = "Tensor loss", **allocators: Allocator) -> Op:
    allocators["loss"] = lambda args: allocate_loss(args, args["logits"], args["logits"].shape[:-1])
    define = partial(define_logit_op, options=f"{options}, {REDUCTION_SCHEMA}", results=results, allocators=allocators)
    two_pass = define(f"{name}_two_pass", run=partial(run_forward, name), backward=_two_pass_backward)
    return define(
        name, run=partial(_run_one_pass, name), backward=_backward, in_cuda_graphs=two_pass, tags=_ONE_PASS_TAGS
    )


def run_forward(function: str, args: Args, unit_gradient: Tensor | None = None) -> None:
    gathers = 2 if args.get("kind") == "jsd" else 1
    run_over_shards(function, args | {"unit_gradient": unit_gradient}, args["logits"], gathers)


def _check_targets(op: str, args: Args) -> None:
    if "target" in args:
        check_tokens(op, args, args["logits"].shape[-1])


def _run_one_pass(function: str, args: Args) -> None:
    saved = args["saved"]
    writes_gradient = saved is not None and args["group"] is None and args["reduction"] != "none"
    gradient = _allocate_gradient(args) if writes_gradient else None
    run_forward(function, args, gradient)
    if saved is not None:
        # A compiled graph may use one storage for several tensors in turn.
        _unit_gradients.pop(saved.untyped_storage(), None)
        if gradient is not None:
            _unit_gradients[saved.untyped_storage()] = gradient


def _run_backward(args: Args, is_from_forward: bool = False) -> None:
    call_native("loss_backward", args | {"is_from_forward": is_from_forward})


def _take_or_recompute(args: Args) -> None:
    written = _unit_gradients.pop(args["saved"].untyped_storage(), None)
    args["grad_logits"] = _allocate_gradient(args) if written is None else written
    _run_backward(args, written is not None)


_BACKWARD = (
    "(Tensor logits, Tensor? teacher, Tensor? class_weight, int vocab_start, int? vocab_size, Tensor saved, "
    "Tensor grad_loss) -> Tensor grad_logits"
)
_backward = Op(f"loss_backward{_BACKWARD}", compute=_take_or_recompute, tags=_ONE_PASS_TAGS)
_two_pass_backward = Op(f"loss_two_pass_backward{_BACKWARD}", run=_run_backward)
