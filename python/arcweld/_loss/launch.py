"""What the ops on logits share: their last arguments and outputs, the shard's collective, and backward."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from arcweld._arguments import needs_gradient
from arcweld._library import allocate_like, call_native, define_op, prepare_call
from arcweld._softmax.collectives import gather_summaries, new_summaries
from arcweld._softmax.shard import SHARD_SCHEMA, VocabShard, shard_arguments
from arcweld._softmax.tokens import check_tokens

_SAVED_FLOATS = 12

# The gradient that a forward pass wrote, by the storage of its `saved` output. The first backward pass takes it out, so
# no other can rewrite or reuse it. It isn't a saved tensor, since a compiled graph would hand that to every backward
# pass. It dies with `saved`, and a backward pass that doesn't find it recomputes it.
_unit_gradients: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
# A compiled graph's own CUDA graphs allow no tensor that the graph doesn't know of, and replay no Python.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def last_arguments(op: str, logits: Tensor, shard: VocabShard | None) -> tuple[str | None, int, int | None, bool]:
    """The arguments that `define_logit_op` adds to a schema."""
    return *shard_arguments(op, shard, "logits", logits, -1), needs_gradient(logits)


def define_logit_op(
    name: str,
    parameters: str,
    results: str,
    *,
    allocate: Callable[..., tuple[Tensor | None, ...]],
    differentiate: Callable[..., Tensor | None],
    differentiable: int = 1,
    flags: int = 0,
) -> Callable[..., Any]:
    """Defines an op that takes the logits, `parameters` and `last_arguments`, and returns `results` and `saved`.

    `allocate(arguments)` makes the results from the arguments by name. The last `flags` parameters are for it alone.
    The first `differentiable` results have gradients, which `differentiate(logits, teacher, saved, *gradients)` takes.
    """

    def by_name(args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(names, args, strict=True))

    def allocate_with_saved(*args: Any) -> tuple[Tensor | None, ...]:
        logits, *_, for_backward = args
        saved = logits.new_empty((*logits.shape[:-1], _SAVED_FLOATS), dtype=torch.float32) if for_backward else None
        return *allocate(by_name(args)), saved

    def run(outputs: tuple[Tensor | None, ...], *args: Any) -> None:
        *problem, _group, _start, _vocab_size, _for_backward = args
        _run_forward(name, by_name(args), (*problem[: len(problem) - flags], *outputs), outputs[-1])

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
        if output[-1] is None:
            raise RuntimeError(f"{name}: for_backward must be True for logits that need a gradient, but is False")
        ctx.mark_non_differentiable(*(tensor for tensor in output[differentiable:] if tensor is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[0], by_name(inputs).get("teacher"), output[-1])

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = gradients[:differentiable]
        has_any = any(gradient is not None for gradient in upstream)
        return differentiate(*ctx.saved_tensors, *upstream) if has_any else None, *(None for _ in names[1:])

    op = define_op(
        f"{name}(Tensor logits, {parameters}, {SHARD_SCHEMA}, bool for_backward) -> ({results}, Tensor? saved)",
        allocate=allocate_with_saved,
        run=run,
        setup_context=save,
        backward=backward,
        tags=_TAGS,
    )
    names = [parameter.name for parameter in op._schema.arguments]  # type: ignore[attr-defined]
    return op


def _run_forward(name: str, arguments: dict[str, Any], native_arguments: tuple[Any, ...], saved: Tensor | None) -> None:
    logits, group, vocab_size = arguments["logits"], arguments["group"], arguments["vocab_size"]
    is_one_pass = saved is not None and group is None and arguments.get("reduction", "none") != "none"
    gradient = allocate_like(logits) if is_one_pass else None
    problem: tuple[Any, ...] = (*native_arguments, gradient, arguments["vocab_start"], vocab_size)
    own = None if group is None else new_summaries(logits, logits.shape[:-1].numel())

    call = prepare_call(name, *problem, own, None)
    if "target" in arguments:
        vocab = logits.shape[-1] if vocab_size is None else vocab_size
        check_tokens(name, arguments["target"], arguments.get("temperatures"), arguments["ignore_index"], vocab)
    call()
    if own is not None:
        prepare_call(name, *problem, None, gather_summaries(own, group))()

    if saved is not None:
        # A compiled graph may use one storage for several tensors in turn.
        _unit_gradients.pop(saved.untyped_storage(), None)
        if gradient is not None:
            _unit_gradients[saved.untyped_storage()] = gradient


def _run_loss_backward(logits: Tensor, teacher: Tensor | None, saved: Tensor, grad_loss: Tensor) -> Tensor:
    written = _unit_gradients.pop(saved.untyped_storage(), None)
    gradient = allocate_like(logits) if written is None else written
    call_native("loss_backward", logits, teacher, saved, grad_loss, gradient, written is not None)
    return gradient


def _run_stats_backward(gradient: Tensor, *args: Any) -> None:
    call_native("token_stats_backward", *args, gradient)


loss_backward = define_op(
    "loss_backward(Tensor logits, Tensor? teacher, Tensor saved, Tensor grad_loss) -> Tensor",
    allocate=allocate_like,
    compute=_run_loss_backward,
    tags=_TAGS,
)
token_stats_backward = define_op(
    "token_stats_backward(Tensor logits, Tensor saved, Tensor? grad_logp, Tensor? grad_lse, Tensor? grad_entropy)"
    " -> Tensor",
    allocate=allocate_like,
    run=_run_stats_backward,
)
