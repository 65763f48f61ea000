"""What a patch asks at each call, since anything may hook, wrap or shard a module after `apply`. All of it is cheap."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
UNSERVED = "a tensor is sharded, quantised, in float64 or on another kind of device"

_PLAIN = (Tensor, nn.Parameter)
_ZERO3_LINEAR = "deepspeed.runtime.zero.linear"
_warned: set[tuple[str, str]] = set()
_Function = TypeVar("_Function")


class Skip(Exception):
    """Why a module keeps the host's code, as the report says it."""


def warn_of_fallback(part: str, cause: str) -> None:
    if not torch.compiler.is_compiling() and (part, cause) not in _warned:
        _warned.add((part, cause))
        warnings.warn(f"Arcweld leaves {part} to transformers: {cause}", stacklevel=2)


def forget_warnings(reported: Iterable[tuple[str, str]] = ()) -> None:
    """Each part and cause may warn once more, except those that a report has just given."""
    _warned.clear()
    _warned.update(reported)


def constant(function: _Function) -> _Function:
    """Dynamo calls it instead of tracing it. This is `assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_served(tensor: Any) -> bool:
    """Whether the ops take it. A subclass, such as a DTensor or a quantised weight, has arithmetic of its own."""
    return type(tensor) in _PLAIN and tensor.dtype in FLOATS and (tensor.is_cuda or tensor.is_cpu)


def origin(function: Any) -> str:
    """The name of the module that defines it. Empty for a wrapper, which may have copied that from what it wraps."""
    return "" if hasattr(function, "__wrapped__") else getattr(function, "__module__", "") or ""


def has_other_call(module: nn.Module) -> bool:
    """Whether a hook on all modules, or a `__call__` of its class's own, runs round its `forward`."""
    return type(module).__call__ is not nn.Module._wrapped_call_impl or bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def runs_class_forward(module: nn.Module, slot: str = "forward") -> bool:
    """Whether the instance has nothing else in `slot`. Whoever takes a wrapper off leaves the bound method there."""
    if slot not in module.__dict__:
        return True
    method = module.__dict__[slot]
    return getattr(method, "__func__", None) is type(module).forward and method.__self__ is module


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks) or has_more_than_forward_hooks(module)


def must_be_called(module: nn.Module) -> bool:
    """`is_hooked`, for a module without parameters. ZeRO-3 hooks every module, but only to fetch and free those."""
    if not is_hooked(module):
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return not all_from(hooks, "deepspeed.") or has_more_than_forward_hooks(module)


def all_from(hooks: Iterable[Any], *packages: str) -> bool:
    return all(str(getattr(hook, "__module__", "")).startswith(packages) for hook in hooks)


def has_more_than_forward_hooks(module: nn.Module) -> bool:
    return bool(
        module._backward_pre_hooks
        or module._backward_hooks
        or has_other_call(module)
        or ("forward" in module.__dict__ and not runs_class_forward(module))
    )


def is_linear(layer: Any) -> bool:
    """Whether its class's `forward` is PyTorch's product. ZeRO-3 has its own, which only saves less for backward."""
    forward = getattr(type(layer), "forward", None)
    return (
        forward is nn.Linear.forward
        and origin(forward) == "torch.nn.modules.linear"
        and (nn.functional.linear is torch._C._nn.linear or origin(nn.functional.linear) == _ZERO3_LINEAR)
    )


def parameter_of(module: nn.Module, name: str) -> Any:
    """The attribute, without the slow `__getattr__` where it is a registered parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters and name not in module.__dict__ else getattr(module, name)


def child_of(module: nn.Module, name: str) -> Any:
    """Likewise for a registered module."""
    children = module._modules
    return children[name] if name in children and name not in module.__dict__ else getattr(module, name)


@contextmanager
def probing() -> Iterator[torch.Generator]:
    """For trying the host's code on a few numbers, whatever modes the caller is in. It leaves their seeds alone."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield torch.Generator().manual_seed(0)


def agree(ours: Tensor, theirs: Any) -> bool:
    return (
        isinstance(theirs, Tensor) and ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), 1e-4, 1e-5)
    )
