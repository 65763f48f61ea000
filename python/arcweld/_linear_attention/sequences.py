"""What the ops that run along sequences share: their result, and their bounds."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils import _pytree

from arcweld._library import call_native


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan:
    """The result of an op that carries a state along each sequence.

    Attributes:
        out: Each token's output.
        state: Each sequence's state after its last token, in float32. None unless it was asked for.
    """

    out: Tensor
    state: Tensor | None = None


_pytree.register_dataclass(Scan)


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    """Of `x`, which is `[B, T, ...]`. It takes any shapes, since it may run ahead of their checks."""
    if cu_seqlens is None:
        return x.shape[0] if x.ndim else 0
    return max(cu_seqlens.numel() - 1, 0)


def check_bounds(op: str, x: Tensor, cu_seqlens: Tensor | None) -> None:
    """Raises `IndexError` for bad bounds. It waits for a GPU."""
    if cu_seqlens is not None:
        sizes = {"batch": 1, "tokens": x.shape[1], "pool_size": len(cu_seqlens), "pad_slot": -1}
        call_native("check_slots", {"slots": None, "cu_seqlens": cu_seqlens.cpu(), **sizes, "op": op})
