"""A head's weight and bias as the ops take them, however a trainer has sharded them."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

import arcweld

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def leave_to_trl(cause: str) -> None:
    warnings.warn(f"Arcweld leaves a loss to TRL: {cause}", stacklevel=2)


def are_served(*inputs: Tensor) -> bool:
    """Whether the ops take these hidden states or logits. Warns if not."""
    if all(each.dtype in _FLOATS and arcweld.backend(each.device) is not None for each in inputs):
        return True
    leave_to_trl("a tensor is in float64 or on another kind of device")
    return False


@contextmanager
def whole_heads(*heads: tuple[Tensor, Tensor, Tensor | None]) -> Iterator[list[Any]]:
    """For each `(hidden, weight, bias)`, gives the weight in the product's dtype, and the bias.

    ZeRO-3 frees a parameter after forward. So what autograd saves of it in here is only where to gather it from.
    """
    operands: list[Any] = []
    sources = {}
    with ExitStack() as stack:
        for hidden, weight, bias in heads:
            stack.enter_context(_gathered(weight, bias))
            device = hidden.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
            pair = _unsharded(weight).to(dtype), _unsharded(bias)
            operands += pair
            for parameter, operand in zip((weight, bias), pair, strict=True):
                if hasattr(parameter, "ds_status"):
                    sources[_place(operand)] = parameter, operand.dtype
        if sources:
            stack.enter_context(saved_tensors_hooks(lambda saved: sources.get(_place(saved), saved.detach()), _unpack))
        yield operands


def _gathered(*parameters: Tensor | None) -> AbstractContextManager[None]:
    """Does nothing without ZeRO-3."""
    context: AbstractContextManager[None] = import_module("trl.trainer.utils").maybe_gather_lm_head_ctx(*parameters)
    return context


def _unsharded(parameter: Any) -> Any:
    """FSDP2's is a DTensor."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    parameter, dtype = packed
    with _gathered(parameter):
        # ZeRO-3 only lets go of this memory, so it lasts as long as the result.
        whole: Tensor = parameter.detach().to(dtype)
    return whole
