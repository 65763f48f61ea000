"""Vocabulary parallelism: which rows of the vocabulary a rank holds."""

from typing import TYPE_CHECKING, Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from arcweld._arguments import BOOL, INTEGER, require
from arcweld._library import Args

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# What `shard_arguments` returns, as part of an op's schema. A group goes by its name, which a compiled graph can hold.
SHARD_SCHEMA = "str? group, int vocab_start, int? vocab_size"


class VocabShard:
    """Says that this rank holds tokens `[start, start + size)` of a vocabulary that the ranks of `group` share.

    Making one is a collective: every rank of `group` must do so, and once is enough. If the shards leave a gap or
    overlap, or any rank's argument is bad, every rank raises. With NCCL, set the current CUDA device first.

    Attributes:
        group: A process group, or None for the world.
        start: This rank's first token.
        size: The rows of this rank's weight, or the columns of its logits. It may differ between ranks, and be 0.
        vocab_size: The whole vocabulary. Tokens from this one on are padding, and banned.
        reduce_hidden_grad: Whether the head's backward sums the hidden gradient over the ranks. Turn it off if the
            caller does so.
    """

    # Not a dataclass: FSDP rebuilds any that it finds among a module's arguments, which would repeat the collective.
    def __init__(
        self, group: "ProcessGroup | None", start: int, size: int, vocab_size: int, *, reduce_hidden_grad: bool = True
    ) -> None:
        resolved = _resolve_group(group)
        # A rank with a bad argument still takes part, or the others would wait for it forever.
        own = _claim(resolved.rank(), start, size, vocab_size, reduce_hidden_grad)
        claims = [own] * resolved.size()
        dist.all_gather_object(claims, own, resolved)
        widest = max(claim.end - claim.start for claim in _check_claims(claims))

        self.group: Final = group
        self.start: Final = int(start)
        self.size: Final = int(size)
        self.vocab_size: Final = int(vocab_size)
        self.reduce_hidden_grad: Final = reduce_hidden_grad
        self._group_name: Final[str] = resolved.group_name
        self._widest: Final[int] = widest

    def __repr__(self) -> str:
        return (
            f"VocabShard(start={self.start}, size={self.size}, vocab_size={self.vocab_size}, "
            f"reduce_hidden_grad={self.reduce_hidden_grad})"
        )

    def __deepcopy__(self, _: object) -> "VocabShard":
        """A process group can't be copied, but a model that holds a shard can."""
        return self


class _Claim(NamedTuple):
    start: int
    end: int
    rank: int
    vocab_size: int
    reduce_hidden_grad: bool


def _claim(rank: int, start: int, size: int, vocab_size: int, reduce_hidden_grad: bool) -> _Claim | Exception:
    op = f"VocabShard on rank {rank}"
    try:
        require(op, INTEGER, start=start, size=size, vocab_size=vocab_size)
        require(op, BOOL, reduce_hidden_grad=reduce_hidden_grad)
    except TypeError as error:
        return error
    for name, value, least in (("start", start, 0), ("size", size, 0), ("vocab_size", vocab_size, 1)):
        if value < least:
            return ValueError(f"{op}: {name} must be at least {least}, but is {value}")
    return _Claim(int(start), int(start + size), rank, int(vocab_size), reduce_hidden_grad)


def _resolve_group(group: "ProcessGroup | None") -> "ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("VocabShard: torch.distributed must be initialized, but isn't")
    resolved = dist.group.WORLD if group is None else group
    if not isinstance(resolved, dist.ProcessGroup):
        raise TypeError(
            f"VocabShard: group must be None or a process group that this rank is in, but is {type(group).__name__}"
        )
    return resolved


def _check_claims(gathered: list[_Claim | Exception]) -> list[_Claim]:
    claims = []
    for claim in gathered:
        if isinstance(claim, Exception):
            raise claim
        claims.append(claim)
    for name in ("vocab_size", "reduce_hidden_grad"):
        values = [getattr(claim, name) for claim in claims]
        if len(set(values)) > 1:
            raise ValueError(f"VocabShard: {name} must be the same on every rank, but is {values}")

    vocab_size, covered, holder = claims[0].vocab_size, 0, None
    for claim in sorted(claim for claim in claims if claim.end > claim.start):
        if claim.start < covered:
            raise ValueError(
                f"VocabShard: shards must not overlap, but ranks {holder} and {claim.rank} both hold "
                f"[{claim.start}, {min(covered, claim.end)})"
            )
        _refuse_gap(covered, min(claim.start, vocab_size), vocab_size)
        covered, holder = claim.end, claim.rank
    _refuse_gap(covered, vocab_size, vocab_size)
    return claims


def _refuse_gap(start: int, end: int, vocab_size: int) -> None:
    if start < end:
        raise ValueError(f"VocabShard: shards must cover [0, {vocab_size}), but leave a gap at [{start}, {end})")


def shard_arguments(op: str, shard: VocabShard | None, name: str, tensor: Tensor, dim: int) -> Args:
    """The arguments of `SHARD_SCHEMA`. Dimension `dim` of `tensor` is this rank's part of the vocabulary."""
    require(op, ("a VocabShard or None", (VocabShard, type(None))), shard=shard)
    if shard is None:
        return {"group": None, "vocab_start": 0, "vocab_size": None}
    if tensor.ndim > 0 and tensor.shape[dim] != shard.size:
        raise ValueError(
            f"{op}: {name} must have shard.size = {shard.size} in dimension {dim}, but has shape {list(tensor.shape)}"
        )
    return {"group": shard._group_name, "vocab_start": shard.start, "vocab_size": shard.vocab_size}


def local_tensor(op: str, name: str, tensor: Tensor, shard: VocabShard | None, dim: int = 0) -> Tensor:
    """This rank's part of a `DTensor` whose dimension `dim` is the vocabulary, differentiably. Others pass through."""
    if type(tensor) in (Tensor, torch.nn.Parameter) or not dist.is_available():
        return tensor
    # Importing this takes longer than importing all of Arcweld.
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        return tensor
    dim %= max(tensor.ndim, 1)
    split = [placement for placement in tensor.placements if not placement.is_replicate()]
    if len(split) > 1 or not all(placement.is_shard(dim) for placement in split):
        raise ValueError(
            f"{op}: {name} must be a Replicate DTensor, or Shard({dim}) over one mesh dimension, "
            f"but has placements {tensor.placements}"
        )
    if split and shard is None:
        raise ValueError(
            f"{op}: {name} is a Shard({dim}) DTensor, which needs shard=VocabShard(...). If FSDP2 sharded it, call "
            f"{op} inside the forward of the module that owns it instead"
        )
    return tensor.to_local()
