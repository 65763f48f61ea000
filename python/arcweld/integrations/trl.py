"""TRL's trainers, with their log-probs and entropies from `arcweld.linear_token_stats`."""

import warnings
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import require
from arcweld._head.api import linear_token_stats
from arcweld.integrations._hosts import require_function, stop_at_bad_labels

__all__ = ["apply"]

_MODULE, _HOOK = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    "hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, "
    "support_ids, score_ids"
)
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def apply(*, recompute: bool | None = None) -> None:
    """Makes `GRPOTrainer`, and the other trainers that share its fused head, score tokens with Arcweld.

    It holds for the whole process, trainers that already exist included. A call that needs more than Arcweld's head
    gives runs TRL's own kernel, with a warning that says why.

    Args:
        recompute: As for `arcweld.linear_token_stats`, whose default None stands for.

    Raises:
        ModuleNotFoundError: TRL isn't installed.
        RuntimeError: This release of TRL has another hook.
    """
    require("apply", ("a bool or None", (bool, type(None))), recompute=recompute)
    require_function("trl", f"{_MODULE}:{_HOOK}", _PARAMETERS)
    module = import_module(_MODULE)
    hook = getattr(module, _HOOK)
    setattr(module, _HOOK, _LogProbFunction(hook.original if isinstance(hook, _LogProbFunction) else hook, recompute))

    from arcweld.integrations._transformers.trainers import keep_references_in_step

    keep_references_in_step()


class _LogProbFunction:
    """Stands in for TRL's autograd function, `original`.

    What a trainer logs must not decide where its log-probs come from: it logs more of a policy than of its reference.
    """

    def __init__(self, original: Any, recompute: bool | None) -> None:
        self.original, self.forward = original, original.forward
        self._settings: dict[str, Any] = {} if recompute is None else {"recompute": recompute}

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
        problem = hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale
        if needs := _unsupported_needs(weight, outputs, support_ids, score_ids):
            warnings.warn(
                f"arcweld.integrations.trl leaves this head to TRL's own kernel, because of {', '.join(needs)}",
                stacklevel=2,
            )
            return self.original.apply(*problem, outputs, support_ids, score_ids)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(hidden.dtype)
        score = partial(linear_token_stats, hidden, weight, targets, bias, logit_scale=logit_scale, softcap=softcap)
        wanted: dict[str, Any] = {"entropy": "entropy" in outputs, "argmax": "is_top1" in outputs}
        stats = score(temperature=temperature, **wanted, **self._settings)
        stop_at_bad_labels(targets, len(weight), -100)

        log_sum_sq_probs = mean_logits = None
        with torch.no_grad():
            if "log_sum_sq_probs" in outputs:
                log_sum_sq_probs = score(temperature=temperature / 2, entropy=False).lse - 2 * stats.lse
            if "mean_logits" in outputs and softcap is None:
                mean_logits = _mean_product(hidden, weight, bias) * (logit_scale / temperature)
            elif "mean_logits" in outputs:
                _, _, _, mean_logits, *_ = self.original.apply(*problem, ("mean_logits",), None, None)
        is_top1 = None if stats.argmax is None else stats.argmax == targets
        return stats.logp, stats.entropy, log_sum_sq_probs, mean_logits, is_top1, None


def _mean_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The mean over the vocabulary of a linear head is the head of its mean row."""
    with torch.autocast(hidden.device.type, enabled=False):
        means = hidden.float() @ weight.mean(0, dtype=torch.float32)
    return means if bias is None else means + bias.mean(dtype=torch.float32)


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
