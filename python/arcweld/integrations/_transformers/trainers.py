"""A trainer's models, and a reference that runs the code that its policy runs."""

from types import ModuleType
from typing import Any

from torch import nn

from arcweld.integrations._imports import when_imported
from arcweld.integrations._transformers import select, swap


def models_of(caller: str, subject: Any) -> dict[str, Any]:
    """The transformers models that a model or a trainer stands for, by the prefix of their names in a report."""
    if isinstance(subject, nn.Module) or not isinstance(getattr(subject, "model", None), nn.Module):
        return {"": select.unwrap(caller, subject)}
    models = {"": select.unwrap(caller, subject.model)}
    others = {name: vars(subject).get(name) for name in ("ref_model", "teacher_model")}
    for key, teacher in vars(subject).get("teacher_models", {}).items():
        others["teacher_model" if key is None else f"teacher_model.{key}"] = teacher
    for name, other in others.items():
        if isinstance(other, nn.Module) and (model := select.unwrap(caller, other)) not in models.values():
            models[name] = model
    return models


def loss_obstacle(subject: Any) -> str | None:
    """Why a trainer won't reach its model's loss, or may want logits with it."""
    if isinstance(subject, nn.Module) or not hasattr(subject, "compute_loss"):
        return None
    is_own = not subject.compute_loss.__module__.startswith("transformers.")
    if is_own or getattr(subject, "compute_loss_func", None) or getattr(subject, "label_smoother", None):
        return "the trainer computes a loss of its own"
    return None


def keep_references_in_step() -> None:
    """From now on, a TRL trainer's `ref_model` is patched whenever its `model` is.

    Kernels round differently, and DPO's rewards and GRPO's KL are differences of the two models' log-probs. Trainers
    load their reference themselves, and may use it before their constructor returns, so each use looks.
    """
    when_imported("trl.trainer.base_trainer", _watch_references)


def _watch_references(module: ModuleType) -> None:
    if (base := getattr(module, "_BaseTrainer", None)) is not None:
        base.ref_model = property(_get_reference, _set_reference, _delete_reference)


def _is_patched(model: nn.Module) -> bool:
    return any(map(swap.is_on, model.modules()))


def _get_reference(trainer: Any) -> Any:
    if "ref_model" not in vars(trainer):
        raise AttributeError(f"{type(trainer).__name__!r} object has no attribute 'ref_model'")
    policy, reference = getattr(trainer, "model", None), vars(trainer)["ref_model"]
    if isinstance(policy, nn.Module) and isinstance(reference, nn.Module):
        is_wanted = _is_patched(policy)
        if is_wanted != _is_patched(reference):
            for model in select.outermost_models(reference):
                _follow(model, is_wanted)
    return reference


def _follow(reference: nn.Module, is_wanted: bool) -> None:
    if is_wanted:
        select.patch_model(reference, keep_logits=None, recompute=None)
    else:
        select.unpatch_model(reference)


def _set_reference(trainer: Any, reference: Any) -> None:
    vars(trainer)["ref_model"] = reference


def _delete_reference(trainer: Any) -> None:
    del vars(trainer)["ref_model"]
