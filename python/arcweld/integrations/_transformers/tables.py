"""Knows, without reading them, that rotary tables hold each angle twice.

`rotary` takes each angle once, and transformers' rotations take any table. Comparing its halves would wait for the GPU.
So the module that makes the tables runs under a mode that marks what repeats by construction. The mark is on the
memory, since ZeRO-3 and checkpointing hand on other tensors that share it, and that count writes together.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arcweld.integrations._transformers.source import Forward
from arcweld.integrations._transformers.swap import Patch, host_class

_ELEMENTWISE = (Tensor.cos, Tensor.sin, torch.cos, torch.sin, Tensor.to, Tensor.float, Tensor.mul)


def repeats(table: Any) -> str | None:
    """ "halves" for `a b a b`, and "pairs" for `a a b b`. None if that isn't known, or it was written to since."""
    if not _has_memory(table):
        return None
    layout, state = getattr(table.untyped_storage(), "_arcweld_repeats", (None, None))
    return layout if layout is not None and state == _state(table) else None


def _has_memory(table: Any) -> bool:
    return type(table) is Tensor and torch._C._has_storage(table) and not table.is_inference()


def _state(table: Tensor) -> tuple[Any, ...]:
    return table._version, table.dtype, table.shape, table.stride(), table.storage_offset()


def _layout_of_result(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if function in _ELEMENTWISE:
        is_scalar = function is not Tensor.mul or isinstance(args[-1], int | float)
        return repeats(args[0]) if args and is_scalar else None
    match function, (*args, *kwargs.values()):
        case torch.cat, ([first, second], -1) if first is second:
            return "halves"
        case torch.repeat_interleave | Tensor.repeat_interleave, (_, int(2), int(-1)):
            return "pairs"
    return None


class _Marking(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (layout := _layout_of_result(function, args, kwargs or {})) and _has_memory(result):
            result.untyped_storage()._arcweld_repeats = layout, _state(result)
        return result


def plan_tables(module: nn.Module) -> Patch:
    return _patch(host_class(module).forward)


@functools.cache
def _patch(host: Forward) -> Patch:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return host(self, *args, **kwargs)
        if torch.is_inference_mode_enabled():
            # Its tensors don't count their writes.
            with torch.inference_mode(False), torch.no_grad():
                return forward(self, *args, **kwargs)
        with _Marking():
            return host(self, *args, **kwargs)

    return Patch(None, forward)
