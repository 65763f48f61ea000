"""Has a TRL trainer score its reference with the code that scores its policy.

Kernels round differently, and DPO's rewards and GRPO's KL are differences of the two models' log-probs.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

import arcweld
from arcweld.integrations._imports import when_imported
from arcweld.integrations._transformers import select, swap


def keep_references_in_step() -> None:
    """From now on, for every trainer."""
    when_imported("trl.trainer.base_trainer", _watch)


def _watch(module: ModuleType) -> None:
    base: Any = getattr(module, "_BaseTrainer", None)
    if base is None or isinstance(vars(base).get("ref_model"), property):
        return
    base.ref_model = _attribute("ref_model", _follow_policy)
    # The constructor sets this just before it precomputes the reference's log-probs.
    base._precompute_model_hash = _attribute("_precompute_model_hash", _name_the_code, _note_the_code)
    base.train, base.evaluate = (_after_rescoring(base, name) for name in ("train", "evaluate"))


def _attribute(name: str, read: Callable[[Any, Any], Any], note: Callable[[Any], None] = lambda _: None) -> property:
    """One that the instance holds. Each use goes through `read(trainer, value)`, and each assignment calls `note`."""

    def get(trainer: Any) -> Any:
        if name not in vars(trainer):
            raise AttributeError(f"{type(trainer).__name__!r} object has no attribute {name!r}")
        return read(trainer, vars(trainer)[name])

    def assign(trainer: Any, value: Any) -> None:
        vars(trainer)[name] = value
        note(trainer)

    return property(get, assign, lambda trainer: vars(trainer).pop(name))


def _is_patched(model: nn.Module) -> bool:
    return any(map(swap.is_on, model.modules()))


def _follow_policy(trainer: Any, reference: Any) -> Any:
    """Trainers load their reference themselves, and may use it before their constructor returns."""
    policy = getattr(trainer, "model", None)
    if not isinstance(policy, nn.Module) or not isinstance(reference, nn.Module):
        return reference
    if (is_wanted := _is_patched(policy)) != _is_patched(reference):
        for model in select.outermost_models(reference):
            if is_wanted:
                select.patch_model(model, keep_logits=None, recompute=None)
            else:
                select.unpatch_model(model)
    return reference


def _code(trainer: Any) -> str:
    """What of Arcweld a log-prob goes through now. Empty for nothing."""
    head = getattr(sys.modules.get("trl.trainer.utils"), "_ChunkedLogProbFunction", None)
    parts = {"head": type(head).__module__.startswith("arcweld."), "layers": _is_patched(trainer.model)}
    return "".join(f" arcweld-{arcweld.__version__}-{part}" for part, is_ours in parts.items() if is_ours)


def _name_the_code(trainer: Any, weights_hash: str | None) -> str | None:
    """Precomputed log-probs are cached on disk under this, for later runs too."""
    return None if weights_hash is None else weights_hash + _code(trainer)


def _note_the_code(trainer: Any) -> None:
    trainer._arcweld_scored_by = _code(trainer)


def _rescore(trainer: Any) -> None:
    """The constructor precomputes, which may be before `apply`. After a step, the reference's weights may be gone."""
    is_fresh = getattr(trainer, "precompute_ref_logps", False) and trainer.state.global_step == 0
    if not is_fresh or getattr(trainer, "_arcweld_scored_by", "") == _code(trainer):
        return

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: again(each, key, batch_size) for key, each in dataset.items()}
        stale = [column for column in dataset.column_names if re.fullmatch("ref_.*logps", column)]
        batch_size = trainer.args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stale), name, batch_size)

    trainer.train_dataset = again(trainer.train_dataset, "train", trainer.args.per_device_train_batch_size)
    if trainer.eval_dataset is not None:
        trainer.eval_dataset = again(trainer.eval_dataset, "eval", trainer.args.per_device_eval_batch_size)
    _note_the_code(trainer)


def _after_rescoring(base: Any, name: str) -> Callable[..., Any]:
    own = vars(base).get(name)

    @functools.wraps(getattr(base, name))
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _rescore(trainer)
        return (getattr(super(base, trainer), name) if own is None else own.__get__(trainer))(*args, **kwargs)

    return method
