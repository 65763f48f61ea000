"""Which of a model's modules get which patch, and what is refused."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

import arcweld
from arcweld.integrations._hosts import unknown_release
from arcweld.integrations._transformers import blocks
from arcweld.integrations._transformers.loss import LOSS
from arcweld.integrations._transformers.patching import Patch, is_patched, runs_forward_of

# By what follows the family's prefix in a class's name.
_COMMON = {"ForCausalLM": LOSS, "Attention": blocks.ATTENTION}
_LLAMA = _COMMON | {"RMSNorm": blocks.NORM, "DecoderLayer": blocks.LAYER}
_GEMMA = _COMMON | {"RMSNorm": blocks.ZERO_CENTERED_NORM, "DecoderLayer": blocks.GEMMA_LAYER}
_HYBRID = _COMMON | {
    "RMSNorm": blocks.ZERO_CENTERED_NORM,
    "RMSNormGated": blocks.GATED_NORM,
    "GatedDeltaNet": blocks.DELTA_NET,
}
_MLP, _EXPERTS, _VISION = {"MLP": blocks.MLP}, {"Experts": blocks.EXPERTS}, {"ForConditionalGeneration": LOSS}
_FAMILIES = {
    "llama": ("Llama", _LLAMA | _MLP),
    "mistral": ("Mistral", _LLAMA | _MLP),
    "qwen2": ("Qwen2", _LLAMA | _MLP),
    "qwen3": ("Qwen3", _LLAMA | _MLP),
    "gemma2": ("Gemma2", _GEMMA | _MLP),
    "gemma3": ("Gemma3", _GEMMA | _MLP | _VISION),
    "mixtral": ("Mixtral", _LLAMA | _EXPERTS),
    "qwen3_moe": ("Qwen3Moe", _LLAMA | _MLP | _EXPERTS),
    "qwen3_next": ("Qwen3Next", _HYBRID | _MLP | _EXPERTS),
    "qwen3_5": ("Qwen3_5", _HYBRID | _MLP | _VISION),
    "qwen3_5_moe": ("Qwen3_5Moe", _HYBRID | _MLP | _EXPERTS | _VISION),
}
_SOURCES = {f"transformers.models.{name}.modeling_{name}": family for name, family in _FAMILIES.items()}


class Match(NamedTuple):
    name: str
    module: nn.Module
    patch: Patch


def unwrap(caller: str, wrapped: object) -> Any:
    """The transformers model inside any wrappers, such as PEFT's, DDP's or that of `torch.compile`."""
    models = _outermost_models(wrapped) if isinstance(wrapped, nn.Module) else set()
    if len(models) != 1:
        kind = type(wrapped).__name__
        raise TypeError(f"{caller}: model must be or wrap one transformers model, but is a {kind} with {len(models)}")
    (model,) = models
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError(f"{caller}: transformers' tensor parallelism isn't supported")
    return model


def _outermost_models(module: nn.Module) -> set[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {model for child in module.children() for model in _outermost_models(child)}


def match_modules(model: nn.Module) -> list[Match]:
    """Every module that has a patch. Raises unless all of them are the ones that the patches were written for."""
    source, patches = _family(model)
    _require_supported_tensors(model)
    matches = []
    for name, module in model.named_modules():
        host: Any = next((each for each in reversed(type(module).__mro__) if _key(each) in patches), None)
        if host is None:
            continue
        patch = patches[_key(host)]
        if not is_patched(module):
            if not runs_forward_of(module, host) or inspect.unwrap(host.forward).__module__ != source:
                raise ValueError(
                    f"apply: the forward of {name or 'the model'} isn't that of transformers' {host.__name__}. A "
                    "subclass or another library has replaced it: call apply first, or on a part of the model"
                )
            if difference := patch.difference(module):
                raise unknown_release("transformers", difference)
        matches.append(Match(name, module, patch))
    return matches


def _key(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def _family(model: nn.Module) -> tuple[str, dict[tuple[str, str], Patch]]:
    source = next((each.__module__ for each in type(model).__mro__ if each.__module__ in _SOURCES), None)
    if source is None:
        raise ValueError(f"apply: {type(model).__name__} is in none of the families {', '.join(_FAMILIES)}")
    prefix, patches = _SOURCES[source]
    for name in (prefix + suffix for suffix in patches):
        found = getattr(sys.modules[source], name, None)
        if found is None:
            raise unknown_release("transformers", f"it has no {name}")
        if found.__module__ != source:
            raise ValueError(f"apply: {found.__module__} has replaced transformers' {name} in this process")
    return source, {(source, prefix + suffix): patch for suffix, patch in patches.items()}


def _require_supported_tensors(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float64:
            raise TypeError(f"apply: parameters must be bfloat16, float16 or float32, but {name} is float64")
        if not parameter.is_meta and arcweld.backend(parameter.device) is None:
            raise ValueError(f"apply: {name} is on {parameter.device}, where this build of Arcweld can't run")
