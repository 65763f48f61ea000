"""Which of a model's linear layers run in FP8. The bare layer holds that, so it survives copies and later adapters."""

from typing import Any

from torch import nn

import arcweld
from arcweld._dense.precisions import fits_fp8

_ATTRIBUTE = "_arcweld_precision"
_ROUTED = frozenset(("experts", "router"))


def _bare(layer: Any) -> Any:
    return layer._modules.get("base_layer", layer)


def precision_of(layer: nn.Module) -> str | None:
    precision: str | None = _bare(layer).__dict__.get(_ATTRIBUTE)
    return precision


def forget_precisions(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)


def try_fp8(model: nn.Module, name: str) -> bool:
    """For a layer that runs on the dense ops."""
    layer = _bare(model.get_submodule(name))
    if not (_ROUTED.isdisjoint(name.split(".")) and fits_fp8(layer.in_features, layer.out_features)):
        return False
    vars(layer)[_ATTRIBUTE] = "fp8"
    return True


def is_emulated(model: nn.Module, name: str) -> bool:
    weight = _bare(model.get_submodule(name)).weight
    return not weight.is_meta and arcweld.backend(weight.device) != "hopper"
