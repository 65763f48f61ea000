"""Knows PEFT's plain LoRA layer, by running its `forward` on symbols."""

import functools
from typing import Any

import torch
from torch import nn

from arcweld.integrations._transformers.guards import constant, is_hooked, origin

_BASE = "base(x)"
_ADAPTED = "((base(x) + (B2(A2(drop2(x))) * scale2)) + (B1(A1(drop1(x))) * scale1))"
# What it must compute, by whether its adapters are disabled and whether they are merged.
_RESULTS = {(False, False): _ADAPTED, (False, True): _BASE, (True, False): _BASE}


class _Symbol:
    """A tensor, a number or a module, which allows a layer nothing but calls, sums, products and casts."""

    dtype = torch.float32

    def __init__(self, text: str) -> None:
        self.text, self.weight = text, torch.empty(0, dtype=self.dtype, device="cpu")

    def __call__(self, x: "_Symbol") -> "_Symbol":
        return _Symbol(f"{self.text}({x.text})")

    def __add__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"({self.text} + {other.text})")

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"({self.text} * {other.text})")

    def to(self, dtype: torch.dtype) -> "_Symbol":
        return self


def is_lora(module: Any) -> bool:
    """Whether its class adds `lora_B(lora_A(lora_dropout(x))) * scaling` for each adapter that has no variant."""
    cls = type(module)
    return _adds_adapters(cls, getattr(cls, "forward", None), getattr(cls, "_cast_input_dtype", None))


@constant
def _adds_adapters(cls: type, forward: Any, cast: Any) -> bool:
    return _probe(cls, forward, cast)


@functools.cache
def _probe(cls: type, forward: Any, cast: Any) -> bool:
    if not all(origin(each).startswith("peft.") for each in (forward, cast)):
        return False
    layer: Any = object.__new__(cls)
    for name, text in {"lora_A": "A", "lora_B": "B", "lora_dropout": "drop", "scaling": "scale"}.items():
        vars(layer)[name] = {adapter: _Symbol(text + adapter) for adapter in "123"}
    vars(layer).update(base_layer=_Symbol("base"), lora_variant={}, _active_adapter=["2", "absent", "1"])
    for (is_disabled, is_merged), expected in _RESULTS.items():
        vars(layer).update(_disable_adapters=is_disabled, merged_adapters=["1"] * is_merged)
        try:
            if forward(layer, _Symbol("x")).text != expected:
                return False
        except Exception:
            return False
    return True


def active_adapters(lora: Any) -> list[str]:
    """Those whose terms it adds while it is enabled."""
    names = lora._modules["lora_A"]._modules
    return [] if lora.merged else [name for name in lora.active_adapters if name in names]


def unmerge_if_disabled(lora: Any) -> None:
    """As its own `forward` does."""
    if lora.disable_adapters and lora.merged:
        lora.unmerge()


def is_idle(dropout: Any) -> bool:
    """Whether a call of this module would only return its input."""
    cls = type(dropout)
    if cls is not nn.Identity and (cls is not nn.Dropout or (dropout.training and dropout.p != 0)):
        return False
    return not is_hooked(dropout) and origin(cls.forward) == cls.__module__
