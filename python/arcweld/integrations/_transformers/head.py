"""Runs one of the head's ops in place of a model's LM head, which PEFT may have wrapped and FSDP2 sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from arcweld.integrations._transformers.guards import (
    FLOATS,
    all_from,
    has_other_call,
    is_hooked,
    is_linear,
    origin,
    runs_class_forward,
)
from arcweld.integrations._transformers.lora import active_adapters, is_lora, unmerge_if_disabled
from arcweld.integrations._transformers.swap import forward_slot

# A plain tuple, since not every library's hooks look for tensors in anything else.
Results = tuple[Any, ...]

# Hopper's kernel takes widths that are a multiple of this.
_WIDTH_STEP = 8
# Their hooks fetch and free weights, and don't care what a module returns.
_SHARDERS = ("torch.distributed.fsdp.", "deepspeed.")


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def head_obstacle(head: Any) -> str | None:
    """Why the head has to compute logits, if it does."""
    if needs_output(head):
        return "its head has a hook or a wrapper that may need them"
    return _product_obstacle(head)


def needs_output(module: Any) -> bool:
    """Whether anything but its caller may look at what it returns."""
    if not is_hooked(module):
        return False
    with_keywords = (module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs)
    hooks = *with_keywords, *module._forward_hooks.values()
    if not all_from(hooks, *_SHARDERS):
        return True
    if module._backward_hooks or module._backward_pre_hooks or has_other_call(module):
        return True
    slot = forward_slot(module)
    return not runs_class_forward(module, slot) or (slot != "forward" and not _is_offloaded(module))


def _is_offloaded(module: Any) -> bool:
    is_outermost = origin(getattr(module.forward, "func", None)) == "accelerate.hooks"
    return is_outermost and type(module._hf_hook).__name__ == "AlignDevicesHook"


def _product_obstacle(head: Any) -> str | None:
    if is_linear(head):
        # FSDP2 makes a weight whole for the call.
        is_sharded = getattr(head, "_is_fsdp_managed_module", False)
        weight = getattr(head.weight, "_local_tensor", head.weight) if is_sharded else head.weight
        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype in FLOATS
        return None if is_plain else "its head's weight is split, quantised or in float64"
    if _is_saved_copy(head):
        parts = [_active_copy(head)]
    elif is_lora(head):
        if any(name in head.lora_variant for name in _active_adapters(head)):
            return "its head has a variant of LoRA, such as DoRA"
        parts = [head.base_layer, *(head.lora_B[name] for name in _active_adapters(head))]
    else:
        return f"its head, a {type(head).__name__}, doesn't run the forward of torch.nn.Linear"
    for part in parts:
        if cause := "a layer inside its head is hooked or sharded" if is_hooked(part) else _product_obstacle(part):
            return cause
    return None


def run_in_head(head: nn.Module, hidden: Tensor, op: Callable[[Operands], Results]) -> Results:
    """The weight may be whole, or on its device, only while the head is being called."""
    if not is_hooked(head):
        return op(_operands(head, hidden))
    results: Results = call_with_forward(
        lambda: head(hidden), head, forward_slot(head), lambda x: op(_operands(head, x))
    )
    return results


@torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
def call_with_forward(
    call: Callable[[], Results], module: nn.Module, slot: str, body: Callable[..., Results]
) -> Results:
    """Runs `body` between the module's hooks.

    FSDP2 may round what a module returns, after it has hooked it. Then the results are taken from before that.
    """
    exact: list[Any] = []

    def forward(*args: Any, **kwargs: Any) -> Results:
        exact[:] = body(*args, **kwargs)
        return tuple(exact)

    with shadowed(module, slot, forward):
        returned = call()
    return tuple(
        new if old is None or new.dtype == old.dtype else old for old, new in zip(exact, returned, strict=True)
    )


@contextmanager
def shadowed(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Hides a method or a child behind `value` for a while. The child's parameters stay registered."""
    attributes = vars(module)
    hidden = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(hidden)


def _is_saved_copy(head: Any) -> bool:
    is_named = any(each.__name__ == "ModulesToSaveWrapper" for each in type(head).__mro__)
    return is_named and origin(type(head).forward) == "peft.utils.other"


def _active_copy(wrapper: Any) -> Any:
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    is_active = names and all(name in wrapper.modules_to_save for name in names)
    return wrapper.modules_to_save[names[0]] if is_active else wrapper.original_module


def _active_adapters(lora: Any) -> list[str]:
    return [] if lora.disable_adapters else active_adapters(lora)


def _operands(head: Any, hidden: Tensor) -> Operands:
    if isinstance(head, nn.Linear):
        return Operands(hidden, head.weight, head.bias)
    if _is_saved_copy(head):
        return _operands(_active_copy(head), hidden)
    unmerge_if_disabled(head)
    return _with_adapters(head, _operands(head.base_layer, hidden))


def _with_adapters(lora: Any, base: Operands) -> Operands:
    """`x Wᵀ + s (x Aᵀ) Bᵀ` is one product of `[x, s x Aᵀ]` and `[W, B]`."""
    x, weight, bias = base
    inputs, weights = [x], [weight]
    for name in _active_adapters(lora):
        down, up, scaling = lora.lora_A[name], lora.lora_B[name], lora.scaling[name]
        low_rank = down(lora.lora_dropout[name](x.to(down.weight.dtype))) * scaling
        padding = 0, -up.in_features % _WIDTH_STEP
        inputs.append(nn.functional.pad(low_rank.to(x.dtype), padding))
        weights.append(nn.functional.pad(up.weight.to(weight.dtype), padding))
        if up.bias is not None:
            bias = up.bias * scaling if bias is None else bias + up.bias * scaling
    return Operands(torch.cat(inputs, -1), torch.cat(weights, -1), bias) if len(inputs) > 1 else base
