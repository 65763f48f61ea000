"""Each token's statistics, and the arguments that each token has of its own."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import NUMBER, OPTIONAL_TENSOR, require
from arcweld._library import Allocator, Args, call_native

# What `temperature_arguments` returns, and the other arguments of C++'s `LogitOptions`.
LOGIT_SCHEMA = "Tensor? temperatures, Scalar temperature, Scalar logit_scale, Scalar? softcap, int ignore_index"
STATS_SCHEMA = "Tensor logp, Tensor? lse, Tensor? entropy, Tensor? argmax"
STATS_UPSTREAM_SCHEMA = "Tensor? grad_logp, Tensor? grad_lse, Tensor? grad_entropy"


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenStats:
    """Each token's statistics, in the shape of `target`. An ignored token has 0 in the floats, and -1 in the ids.

    Attributes:
        logp: The target's log-probability, in float32.
        lse: The logarithm of the softmax's denominator, in float32.
        entropy: In nats, in float32. None unless it was asked for.
        argmax: The likeliest token, and the lowest on ties, in int64. None unless it was asked for.
        ids_logp: `[..., K]`: the log-probabilities of `linear_token_stats`' `ids`, and 0 for padding.
        top_ids: `[..., top_k]`, in int64: the likeliest tokens in descending order, and the lower id first on ties.
        top_logp: Their log-probabilities.
        mean_logit: The mean of z.
        collision: `log sum p^2`. This and the four before it are the head's alone, and None unless asked for.
    """

    logp: Tensor
    lse: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    ids_logp: Tensor | None = None
    top_ids: Tensor | None = None
    top_logp: Tensor | None = None
    mean_logit: Tensor | None = None
    collision: Tensor | None = None


# So that wrappers such as FSDP find the tensors in a module's result.
_pytree.register_dataclass(TokenStats)
_FIELDS = tuple(field.name for field in fields(TokenStats))


def token_stats_from(results: Args) -> TokenStats:
    return TokenStats(**{name: results[name] for name in _FIELDS if name in results})


def per_token(rows: str, *more: int, dtype: torch.dtype = torch.float32) -> Allocator:
    """Allocates `[..., *more]`, for the argument `rows` of shape `[..., width]`."""
    return lambda args: args[rows].new_empty((*args[rows].shape[:-1], *more), dtype=dtype)


def stats_allocators(rows: str) -> dict[str, Allocator]:
    return dict.fromkeys(("logp", "lse", "entropy"), per_token(rows)) | {"argmax": per_token(rows, dtype=torch.int64)}


def as_float32(op: str, name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"{op}: {name} must have a float dtype, but is {tensor.dtype}")
    return tensor.to(torch.float32)


def class_weight_argument(op: str, class_weight: Tensor | None) -> Tensor | None:
    require(op, OPTIONAL_TENSOR, class_weight=class_weight)
    return None if class_weight is None else as_float32(op, "class_weight", class_weight.detach())


def broadcast_to_tokens(op: str, name: str, tensor: Tensor, tokens: tuple[int, ...]) -> Tensor:
    """The ranks must match: `[B]` against `[B, T]` would line up with the wrong dimension whenever B equals T."""
    sizes = zip(tensor.shape, tokens, strict=False)
    if tensor.ndim != len(tokens) or any(own != 1 and own != wanted for own, wanted in sizes):
        raise ValueError(
            f"{op}: {name} must have the rank of the tokens' shape {list(tokens)} and broadcast to it, "
            f"but has shape {list(tensor.shape)}"
        )
    return tensor.detach().expand(tokens)


def token_temperatures(op: str, temperature: Tensor, tokens: tuple[int, ...]) -> Tensor:
    """One for each token. A tensor of one element serves them all, whatever its rank."""
    if temperature.ndim != len(tokens) and temperature.numel() == 1:
        temperature = temperature.reshape([1] * len(tokens))
    return broadcast_to_tokens(op, "temperature", temperature, tokens)


def temperature_arguments(op: str, temperature: float | Tensor, target: Tensor) -> Args:
    """The temperature that all tokens share, and each token's own."""
    if not isinstance(temperature, Tensor):
        require(op, ("a number or a tensor", NUMBER[1]), temperature=temperature)
        return {"temperature": temperature, "temperatures": None}
    own = token_temperatures(op, as_float32(op, "temperature", temperature), target.shape)
    return {"temperature": 1.0, "temperatures": own}


def check_tokens(op: str, args: Args, columns: int) -> None:
    """What `checked()` adds on a GPU. Without a shard, the vocabulary has `columns` tokens."""
    tokens = {name: None if args[name] is None else args[name].cpu() for name in ("target", "temperatures")}
    vocab = columns if args["vocab_size"] is None else args["vocab_size"]
    call_native("check_tokens", tokens | {"ignore_index": args["ignore_index"], "vocab": vocab, "op": op})
