"""The head's two registered ops, and their backward ops."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from arcweld._head.chunks import (
    CHUNK_SCHEMA,
    UNIT_ALLOCATORS,
    UNIT_SCHEMA,
    as_unit_gradients,
    run_in_chunks,
    scale_unit_gradients,
)
from arcweld._head.keeping import KEPT_ALLOCATORS, KEPT_SCHEMA, in_kept_form, with_room_to_keep
from arcweld._library import CONSTANTS, Allocator, Args, Op, call_native
from arcweld._softmax.collectives import SUMMARY_FLOATS, check_over_shards, run_over_shards, run_summing_hidden_gradient
from arcweld._softmax.reduction import REDUCTION_SCHEMA, UNREDUCED, allocate_loss, reduction_weight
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
    f"Tensor hidden, Tensor weight, Tensor target, Tensor? bias, {LOGIT_SCHEMA}, {SHARD_SCHEMA}, bool sums_hidden_grad,"
    " bool foresees, bool allow_tf32"
)
_LOSS = f"Scalar label_smoothing, Scalar z_loss, Tensor? class_weight, {REDUCTION_SCHEMA}"
_STATE = f"Tensor saved, {KEPT_SCHEMA}, {UNIT_SCHEMA}"
_STATE_ALLOCATORS = (
    {"saved": per_token("hidden", CONSTANTS["HeadState::kSavedFloats"])} | KEPT_ALLOCATORS | UNIT_ALLOCATORS
)
# How every backward op's schema ends.
GRADIENTS_SCHEMA = (
    "bool wants_grad_hidden, bool wants_grad_weight, bool wants_grad_bias)"
    " -> (Tensor? grad_hidden, Tensor? grad_weight, Tensor? grad_bias)"
)


class Passes:
    """Runs the C++ function `name`, and its backward. Chunks make the gradients of the first of its `results`.

    An objective that has no target overrides `token_inputs`, `run_forward` and `find_live`.
    """

    token_inputs = ("hidden", "target", "temperatures")

    def __init__(self, name: str, results: tuple[str, ...]) -> None:
        self.name, self._results = name, results
        self._first, *self._others = (f"grad_{result}" for result in results)

    def forward(self, args: Args) -> None:
        if args["chunk"] == 0:
            self.run_forward(in_kept_form(args))
        elif args["hidden"].shape[:-1].numel() <= args["chunk"]:
            self._both(as_unit_gradients(args), None)
        else:
            self._in_chunks(args)

    def backward(self, args: Args) -> None:
        has_units = any(args[name] is not None for name in UNIT_ALLOCATORS)
        run: Callable[[Args], None] = partial(call_native, f"{self.name}_backward")
        if has_units and all(args.get(name) is None for name in self._others):
            run = partial(scale_unit_gradients, upstream=args[self._first])
        run_summing_hidden_gradient(run, in_kept_form(args) | {"accumulate": False})

    def run_forward(self, args: Args) -> None:
        run_over_shards(self.name, args, args["hidden"], floats=self.shard_floats(args))

    def shard_floats(self, args: Args) -> int:
        """What a rank tells the others of each token."""
        return SUMMARY_FLOATS

    def find_live(self, args: Args) -> Tensor:
        """Also checks the tokens' values, so that an error numbers them as the whole call does."""
        if not args["target"].is_cuda:
            check_tokens(args.get("op", self.name), args, len(args["weight"]))
        live: Tensor = args["target"] != args["ignore_index"]
        return live

    def _both(self, args: Args, upstream: Tensor | None) -> None:
        args = in_kept_form(with_room_to_keep(args))
        self.run_forward(args)
        result = args[self._results[0]]
        upstream = result.new_ones(()) if upstream is None else upstream
        arriving = dict.fromkeys(self._others) | {self._first: upstream.expand(result.shape)}
        call_native(f"{self.name}_backward", args | arriving)

    def _in_chunks(self, args: Args) -> None:
        # So that an error speaks of the whole call.
        check_over_shards(self.name, args, args["hidden"], self.shard_floats(args))
        live = self.find_live(args)
        run = partial(run_in_chunks, live=live, inputs=self.token_inputs, results=(*self._results, "saved"))
        if args.get("reduction", "none") == "none":
            run(args, both_passes=partial(self._both, upstream=None))
            return
        weight = reduction_weight(args, live if args.get("class_weight") is None else _target_weights(args, live))
        losses = torch.empty_like(live, dtype=torch.float32, memory_format=torch.contiguous_format)
        run(args | UNREDUCED | {"loss": losses}, both_passes=partial(self._both, upstream=weight))
        args["loss"].copy_(losses.sum(dtype=torch.float64) * weight)


def _target_weights(args: Args, live: Tensor) -> Tensor:
    class_weight: Tensor = args["class_weight"]
    return class_weight[args["target"].clamp(0, len(class_weight) - 1)].where(live, 0)


def _check_targets(op: str, args: Args) -> None:
    check_tokens(op, args, len(args["weight"]))


def define_head_op(
    name: str,
    *,
    options: str,
    results: str,
    allocators: dict[str, Allocator],
    backward: str,
    passes_type: type[Passes] = Passes,
    check: Callable[[str, Args], None] = _check_targets,
) -> Op:
    """`options` and `backward` are what each pass takes beside the head and its state."""
    passes = passes_type(name, tuple(allocators))
    return Op(
        f"{name}({_HEAD}, bool keeps, {CHUNK_SCHEMA}, {options}) -> ({results}, {_STATE})",
        results=allocators | _STATE_ALLOCATORS,
        run=passes.forward,
        check=check,
        backward=Op(
            f"{name}_backward({_HEAD}, {_STATE}, {backward}, {GRADIENTS_SCHEMA}",
            run=passes.backward,
        ),
    )


token_stats_op = define_head_op(
    "linear_token_stats",
    options="str op, bool wants_lse, bool wants_entropy, bool wants_argmax",
    results=STATS_SCHEMA,
    allocators=stats_allocators("hidden"),
    backward=STATS_UPSTREAM_SCHEMA,
)
cross_entropy_op = define_head_op(
    "linear_cross_entropy",
    options=_LOSS,
    results="Tensor loss",
    allocators={"loss": lambda args: allocate_loss(args, args["hidden"], args["hidden"].shape[:-1])},
    backward=f"{_LOSS}, Tensor grad_loss",
)
