"""TRL's trainers, on Arcweld's heads."""

from functools import partial
from importlib import import_module

from arcweld._arguments import BOOL, optional, require
from arcweld.integrations._hosts import require_function
from arcweld.integrations._imports import when_imported

__all__ = ["apply"]

_MODULE, _HOOK = "trl.trainer.utils", "_ChunkedLogProbFunction"


def apply(*, recompute: bool | None = None) -> None:
    """Makes TRL's trainers score tokens, and distil, with Arcweld.

    It holds for the whole process, trainers that already exist included. A call that the ops can't serve runs TRL's
    own code, with a warning that says why.

    Args:
        recompute: As for `arcweld.linear_token_stats` and `arcweld.linear_distill_loss`.

    Raises:
        ModuleNotFoundError: TRL isn't installed.
        RuntimeError: This release of TRL has another hook for log-probs.
    """
    from arcweld.integrations._trl import distillation, log_probs

    require("apply", optional(BOOL), recompute=recompute)
    require_function("trl", f"{_MODULE}:{_HOOK}", log_probs.PARAMETERS)
    module = import_module(_MODULE)
    hook = getattr(module, _HOOK)
    original = hook.original if isinstance(hook, log_probs.LogProbFunction) else hook
    setattr(module, _HOOK, log_probs.LogProbFunction(original, recompute))
    when_imported("trl.trainer.distillation_trainer", partial(distillation.patch_head, recompute))
    when_imported("trl.experimental.gkd.gkd_trainer", partial(distillation.patch_loss, "GKDTrainer"))
    when_imported("trl.experimental.gold.gold_trainer", partial(distillation.patch_loss, "GOLDTrainer"))

    from arcweld.integrations._transformers.references import keep_references_in_step

    keep_references_in_step()
