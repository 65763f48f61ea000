"""TRL's trainers, with their log-probs and entropies from `arcweld.linear_token_stats`."""

import warnings
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from arcweld._head.api import linear_token_stats
from arcweld.integrations._hosts import require_function

__all__ = ["apply"]

_MODULE, _HOOK = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    "hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, "
    "support_ids, score_ids"
)
_OUTPUTS = ("log_probs", "entropy", "is_top1")


def apply() -> None:
    """Makes `GRPOTrainer`, and the other trainers that share its fused head, score tokens with Arcweld.

    It holds for the whole process, trainers that already exist included. A call that needs more than Arcweld's head
    gives runs TRL's own kernel, with a warning that says why.

    Raises:
        ModuleNotFoundError: TRL isn't installed.
        RuntimeError: This release of TRL has another hook.
    """
    require_function("trl", f"{_MODULE}:{_HOOK}", _PARAMETERS)
    module = import_module(_MODULE)
    hook = getattr(module, _HOOK)
    if not isinstance(hook, _LogProbFunction):
        setattr(module, _HOOK, _LogProbFunction(hook))


class _LogProbFunction:
    """Stands in for TRL's autograd function, `original`."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.forward = original.forward

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> Any:
        if needs := _unsupported_needs(weight, outputs, support_ids, score_ids):
            warnings.warn(
                f"arcweld.integrations.trl leaves this head to TRL's own kernel, because of {', '.join(needs)}",
                stacklevel=2,
            )
            return self._original.apply(
                hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale, outputs, support_ids,
                score_ids,
            )  # fmt: skip
        if not torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(hidden.dtype)
        stats = linear_token_stats(
            hidden,
            weight,
            targets,
            bias,
            temperature=temperature,
            logit_scale=logit_scale,
            softcap=softcap,
            entropy="entropy" in outputs,
            argmax="is_top1" in outputs,
        )
        is_top1 = None if stats.argmax is None else stats.argmax == targets
        return stats.logp, stats.entropy, None, None, is_top1, None


def _unsupported_needs(
    weight: Tensor, outputs: tuple[str, ...], support_ids: Tensor | None, score_ids: Tensor | None
) -> list[str]:
    needs = {name: name not in _OUTPUTS for name in outputs} | {
        "support_ids": support_ids is not None,
        "score_ids": score_ids is not None,
        # ZeRO-3 frees the weight after forward, and only TRL's backward gathers it again.
        "DeepSpeed ZeRO-3": hasattr(weight, "ds_status"),
    }
    return [name for name, is_needed in needs.items() if is_needed]
