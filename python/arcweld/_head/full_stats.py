"""The op behind `linear_token_stats`' `ids`, `support`, `top_k`, `mean_logit` and `collision`."""

import torch
from torch import Tensor

from arcweld._arguments import require
from arcweld._head.chunks import NO_CHUNKS
from arcweld._head.ops import Passes, define_head_op
from arcweld._library import CONSTANTS, Allocator, Args, call_native
from arcweld._softmax.tokens import STATS_SCHEMA, STATS_UPSTREAM_SCHEMA, check_tokens, per_token, stats_allocators

_MAX_TOP_K = CONSTANTS["FullTokenStats::kMaxTopK"]
_MAX_IDS = CONSTANTS["TokenLists::kMaxIds"]
_LISTS = "Tensor? ids, Tensor? support"


def _size(args: Args, name: str) -> int:
    """C++ refuses a list of the wrong shape, by name."""
    listed: Tensor | None = args[name]
    return 0 if listed is None or listed.ndim != args["hidden"].ndim else listed.shape[-1]


def _allocate_ids_logp(args: Args) -> Tensor | None:
    return None if args["ids"] is None else per_token("hidden", _size(args, "ids"))(args)


def _top(dtype: torch.dtype) -> Allocator:
    return lambda args: per_token("hidden", args["top_k"], dtype=dtype)(args) if args["top_k"] > 0 else None


def _allocate_scores(args: Args) -> Tensor | None:
    slots = _size(args, "support") + _size(args, "ids") + args["top_k"]
    return per_token("hidden", slots + CONSTANTS["FullHeadState::kExtraScores"])(args)


class _Passes(Passes):
    def shard_floats(self, args: Args) -> int:
        """C++'s `FullHeadState::shard_floats`."""
        floats: int = _size(args, "ids" if args["support"] is None else "support") + 2 * args["top_k"]
        return CONSTANTS["FullHeadState::kExtraShardFloats"] + (floats + 3) // 4 * 4


def _check(op: str, args: Args) -> None:
    check_tokens(op, args, len(args["weight"]))
    on_host = {name: None if args[name] is None else args[name].cpu() for name in ("target", "ids", "support")}
    vocab = len(args["weight"]) if args["vocab_size"] is None else args["vocab_size"]
    call_native("check_token_lists", on_host | {"ignore_index": args["ignore_index"], "vocab": vocab})


_op = define_head_op(
    "linear_token_stats_full",
    options=f"{_LISTS}, SymInt top_k, str op, bool wants_lse, bool wants_entropy, bool wants_argmax,"
    " bool wants_mean_logit, bool wants_collision",
    results=f"{STATS_SCHEMA}, Tensor? ids_logp, Tensor? top_ids, Tensor? top_logp, Tensor? mean_logit,"
    " Tensor? collision, Tensor scores",
    allocators={
        **stats_allocators("hidden"),
        "ids_logp": _allocate_ids_logp,
        "top_ids": _top(torch.int64),
        "top_logp": _top(torch.float32),
        "mean_logit": per_token("hidden"),
        "collision": per_token("hidden"),
        "scores": _allocate_scores,
    },
    backward=f"{_LISTS}, Tensor? top_ids, Tensor scores, {STATS_UPSTREAM_SCHEMA}, Tensor? grad_ids_logp,"
    " Tensor? grad_top_logp",
    passes_type=_Passes,
    check=_check,
)


def full_token_stats(args: Args, recompute: bool | None) -> Args:
    """The results by name."""
    op, top_k = args["op"], args["top_k"]
    # The results are allocated before C++ sees these sizes.
    require(op, ("an integer", (int, torch.SymInt)), top_k=top_k)
    if not 0 <= top_k <= _MAX_TOP_K:
        raise ValueError(f"{op}: top_k must be in [0, {_MAX_TOP_K}], but is {top_k}")
    for name in ("ids", "support"):
        if isinstance(args[name], Tensor) and (size := _size(args, name)) > _MAX_IDS:
            raise ValueError(f"{op}: the last dimension of {name} must be at most {_MAX_IDS}, but is {size}")

    # Beside a support, kept logits serve only a gradient of the entropy or the top-k, which seldom comes.
    is_dense = args["wants_entropy"] or top_k > 0
    keeps = args["keeps"] and (args["support"] is None or (recompute is False and is_dense))
    # A chunk's gradient is that of `logp` alone.
    has_lists = top_k > 0 or args["ids"] is not None or args["support"] is not None
    results: Args = _op(**args | (NO_CHUNKS if has_lists else {}) | {"keeps": keeps, "foresees": False})
    return results
