"""What `apply` needs to know of a trainer."""

from typing import Any

from torch import nn

from arcweld.integrations._transformers import select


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
