"""verl's fused head, on `arcweld.linear_token_stats`."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from arcweld._head.api import linear_token_stats
from arcweld._softmax.shard import VocabShard
from arcweld.integrations._hosts import require_function, unknown_release

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["apply"]

_MODULE, _HOOK = "verl.utils.kernel.linear_cross_entropy", "linear_cross_entropy"
_PARAMETERS = "hidden, weight, labels, temperature, reduction, dist_process_group"
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda logp: logp, "sum": Tensor.sum, "mean": Tensor.mean}


def apply() -> None:
    """Replaces verl's `linear_cross_entropy` in this process, so call it in every worker.

    Raises:
        ModuleNotFoundError: verl isn't installed.
        RuntimeError: This release of verl has another hook.
    """
    require_function("verl", f"{_MODULE}:LinearCrossEntropy", _PARAMETERS)
    original = vars(sys.modules[_MODULE]).get(_HOOK)
    if original is None:
        raise unknown_release("verl", f"{_MODULE} has no {_HOOK}")
    # The Megatron modules bind the name when they are imported, which may have happened already.
    for name, module in list(sys.modules.items()):
        if name.startswith("verl.") and getattr(module, "__dict__", {}).get(_HOOK) is original:
            setattr(module, _HOOK, _linear_cross_entropy)


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: "ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor | None]:
    """Flat log-probs, which `reduction` applies to, and flat entropies."""
    reduce = _REDUCTIONS.get(reduction.lower())
    if reduce is None:
        raise ValueError(f"linear_cross_entropy: reduction must be one of {list(_REDUCTIONS)}, but is {reduction!r}")
    is_whole = dist_process_group is None or dist_process_group.size() == 1
    shard = None if is_whole else _equal_shard(dist_process_group, len(weight))
    # Megatron's hidden states are [tokens, 1, H], and its labels [1, tokens].
    stats = linear_token_stats(hidden.flatten(0, -2), weight, labels.flatten(), temperature=temperature, shard=shard)
    return reduce(stats.logp), stats.entropy


@functools.cache
def _equal_shard(group: "ProcessGroup", size: int) -> VocabShard:
    """Cached, since making one synchronises. verl's callers sum the hidden gradient, in a reduce-scatter."""
    return VocabShard(group, group.rank() * size, size, group.size() * size, reduce_hidden_grad=False)
