"""Offers each module of a model to the patch that might serve it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

import arcweld
from arcweld.integrations._transformers import (
    attention,
    causal_lm,
    delta_rule,
    dense_experts,
    experts,
    layer,
    linear,
    mlp,
    norm,
    swap,
    tables,
)
from arcweld.integrations._transformers.guards import Skip
from arcweld.integrations._transformers.precision import forget_precisions

# A class's name only says which patch to ask, and so what the report lists. The patch goes by the class's code. It
# returns None for a module that has nothing for it to replace.
_PLANS: dict[str, Callable[[Any], swap.Patch | None]] = {
    "Norm(Gated)?$": norm.plan_norm,
    "(MLP|Mlp|FeedForward)$": linear.or_only_layers(mlp.plan_mlp),
    "Experts$": experts.plan_experts,
    "Moe$": dense_experts.plan_block,
    "RotaryEmbedding$": tables.plan_tables,
    "(Attention|Indexer)$": linear.or_only_layers(attention.plan_attention),
    "GatedDeltaNet$": linear.or_only_layers(delta_rule.plan_delta_rule),
    "DecoderLayer$": layer.plan_layer,
}


def unwrap(caller: str, wrapped: object) -> Any:
    """The transformers model inside any wrappers, such as PEFT's, DDP's or that of `torch.compile`."""
    models = outermost_models(wrapped) if isinstance(wrapped, nn.Module) else set()
    if len(models) != 1:
        kind = type(wrapped).__name__
        raise TypeError(f"{caller}: model must be or wrap one transformers model, but is a {kind} with {len(models)}")
    return models.pop()


def outermost_models(module: nn.Module) -> set[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {model for child in module.children() for model in outermost_models(child)}


def patch_model(
    model: Any, *, keep_logits: bool | None, recompute: bool | None, loss_obstacle: str | None = None
) -> list[tuple[str, str | Skip]]:
    """Each module's name, with its part or the reason that it has none. With no part, the model stays plain."""
    causal_lm.set_options(model, keep_logits, recompute)
    forget_precisions(model)
    outcomes: list[tuple[str, str | Skip]] = []
    # Children first, since a layer's patch depends on its norms'.
    for name, module in reversed(list(_language_modules(model))):
        try:
            patch = patch_module(module) if module is model or not isinstance(module, PreTrainedModel) else None
            if patch is not None:
                outcomes += reversed(list(_outcomes(name, module, patch)))
        except Skip as reason:
            swap.uninstall(module)
            outcomes.append((name, reason))
    if loss_obstacle and outcomes and outcomes[-1][0] == "":
        swap.uninstall(model)
        outcomes[-1] = "", Skip(loss_obstacle)
    if all(isinstance(outcome, Skip) for _, outcome in outcomes):
        unpatch_model(model)
    return outcomes[::-1]


def _outcomes(name: str, module: nn.Module, patch: swap.Patch) -> Iterator[tuple[str, str | Skip]]:
    if patch.part is not None:
        yield name, patch.part
    if patch.skipped is not None:
        yield name, Skip(patch.skipped)
    for child in patch.layers:
        cause = linear.linear_obstacle(getattr(module, child))
        yield f"{name}.{child}", "linear" if cause is None else Skip(cause)


def patch_module(module: nn.Module) -> swap.Patch | None:
    """Returns the patch that it installed, or raises `Skip`."""
    plan = causal_lm.plan_loss if isinstance(module, PreTrainedModel) else _plan_for(swap.host_class(module))
    try:
        if plan is None or (patch := plan(module)) is None:
            return None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Skip(f"it isn't built as Arcweld expects: {error!r}") from error
    for parameter in module.parameters():
        if parameter.dtype == torch.float64:
            raise Skip("it has float64 parameters")
        if not parameter.is_meta and arcweld.backend(parameter.device) is None:
            raise Skip(f"it is on {parameter.device}, where this build of Arcweld can't run")
    swap.install(module, patch)
    return patch


def unpatch_model(model: nn.Module) -> None:
    forget_precisions(model)
    for module in model.modules():
        swap.uninstall(module)
        causal_lm.forget_options(module)


def restore_module(host: type[nn.Module], finish: Callable[[Any], None] | None = None) -> nn.Module:
    """The choice of a patch depends on the module's state, which pickle hands over later. `finish` runs then."""
    module = object.__new__(host)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if finish is not None:
            finish(module)
        elif vars(module).pop("_arcweld_is_on", False):
            patch_if_possible(module)

    vars(module)["__setstate__"] = set_state
    return module


def patch_if_possible(module: nn.Module) -> None:
    with contextlib.suppress(Skip):
        patch_module(module)


@functools.cache
def _plan_for(cls: type) -> Callable[[Any], swap.Patch | None] | None:
    plans = (plan for each in cls.__mro__ for pattern, plan in _PLANS.items() if re.search(pattern, each.__name__))
    return next(plans, None)


def _language_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """Without the towers and projectors for images and sound, which a call with text alone doesn't reach."""
    text = type(model.config.get_text_config())
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    parts = [each for each in models if type(each.config) is text] or [model]
    towers = [each for each in models[1:] if each not in parts and "text" not in each.input_modalities]
    wanted = {model, *(module for part in parts for module in part.modules())}
    wanted -= {module for tower in towers if not set(parts) & set(tower.modules()) for module in tower.modules()}
    return ((name, module) for name, module in model.named_modules() if module in wanted)
