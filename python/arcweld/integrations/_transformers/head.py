"""Runs one of the head's ops in place of a model's LM head, which PEFT may have wrapped and FSDP2 sharded."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from arcweld.integrations._transformers.patching import forward_slot, is_hooked, shadowed

_Result = TypeVar("_Result")
# Hopper's kernel takes widths that are a multiple of this.
_WIDTH_STEP = 8


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def head_obstacle(head: Any) -> str | None:
    """Why the head isn't one matrix product, if it isn't."""
    if _is_peft(head, "ModulesToSaveWrapper"):
        return head_obstacle(_active_copy(head))
    if _is_peft(head, "Linear") and hasattr(head, "lora_A"):
        if any(name in head.lora_variant for name in _active_adapters(head)):
            return "its head has a variant of LoRA, such as DoRA"
        return head_obstacle(head.base_layer)
    if type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a torch.nn.Linear"
    if "forward" in head.__dict__ and forward_slot(head) == "forward":
        return "something has replaced its head's forward"
    return None


def run_in_head(head: nn.Module, hidden: Tensor, op: Callable[[Operands], _Result]) -> _Result:
    return _run_between_hooks(head, hidden, op) if is_hooked(head) else op(_operands(head, hidden))


@torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
def _run_between_hooks(head: nn.Module, hidden: Tensor, op: Callable[[Operands], _Result]) -> _Result:
    """The weight may be whole, or on its device, only while the head is being called."""
    computed = []

    def forward(hidden: Tensor) -> _Result:
        result = op(_operands(head, hidden))
        computed.extend(_identities(result))
        return result

    with shadowed(head, forward_slot(head), forward):
        result: _Result = head(hidden)
    if _identities(result) != computed:
        raise ValueError("a hook on the model's head changes its output, so Arcweld can't leave the logits out")
    return result


def _identities(result: object) -> list[tuple[int, int]]:
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


def _is_peft(head: Any, name: str) -> bool:
    return any(each.__name__ == name and each.__module__.startswith("peft.") for each in type(head).__mro__)


def _active_copy(wrapper: Any) -> Any:
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    copies = [wrapper.modules_to_save[name] for name in names if name in wrapper.modules_to_save]
    return copies[0] if copies else wrapper.original_module


def _active_adapters(lora: Any) -> list[str]:
    return (
        [] if lora.disable_adapters or lora.merged else [name for name in lora.active_adapters if name in lora.lora_A]
    )


def _operands(head: Any, hidden: Tensor) -> Operands:
    if isinstance(head, nn.Linear):
        return Operands(hidden.to(head.weight.device), head.weight, head.bias)
    if _is_peft(head, "ModulesToSaveWrapper"):
        return _operands(_active_copy(head), hidden)
    if head.disable_adapters and head.merged:
        head.unmerge()  # As PEFT's own forward does.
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
