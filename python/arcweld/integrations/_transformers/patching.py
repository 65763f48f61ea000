"""Gives one module another `forward`, and leaves its class and every other instance alone.

The module moves to a subclass of the same name, as under FSDP2. A bound method in the instance would still point at the
original in `DataParallel`'s replicas, keep a deleted model's memory until the next collection, and bypass the
checkpointing that newer releases wrap around a class's `forward`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def _no_obstacle(_module: Any) -> None:
    return None


@dataclass(frozen=True)
class Patch:
    """How to speed up one kind of module.

    Attributes:
        part: Its name in the report.
        make_forward: Makes the new `forward` from transformers' own.
        hooks: Names that transformers' `forward` must use, because the patch takes effect through them.
        attributes: Where the new `forward` restates the old, all of the module's attributes that the old may use.
        obstacle: Why a module has to stay as it is, if it does.
    """

    part: str
    make_forward: Callable[[Forward], Forward]
    hooks: tuple[str, ...] = ()
    attributes: tuple[str, ...] | None = None
    obstacle: Callable[[Any], str | None] = _no_obstacle

    def difference(self, module: nn.Module) -> str | None:
        """How this release's `forward` differs from the one that the patch was written for."""
        if not _can_be_copied(type(module).forward):
            return f"{type(module).__name__}.forward has an unknown kind of decorator"
        names = set(inspect.unwrap(type(module).forward).__code__.co_names)
        if missing := {*self.hooks, *(self.attributes or ())} - names:
            return f"{type(module).__name__}.forward doesn't use {', '.join(sorted(missing))}"
        used = {name for name in names if hasattr(module, name) and not hasattr(nn.Module, name)}
        if self.attributes is not None and (unknown := used - set(self.attributes)):
            return f"{type(module).__name__}.forward also uses {', '.join(sorted(unknown))}"
        return None


def is_patched(module: nn.Module) -> bool:
    return hasattr(type(module), "_arcweld_patch")


def install(module: nn.Module, patch: Patch) -> None:
    host: type = type(module)
    module.__class__ = _patched_class(host, patch)
    if (slot := forward_slot(module)) in vars(module):
        vars(module)[slot] = MethodType(type(module).forward, module)


@functools.cache
def _patched_class(host: type[nn.Module], patch: Patch) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _new_module, (host, patch), module.__getstate__()

    members = {
        # `Trainer` and `generate` read the signature.
        "forward": functools.wraps(host.forward)(patch.make_forward(host.forward)),
        "_arcweld_patch": patch,
        "__module__": host.__module__,
        "__doc__": host.__doc__,
        "__reduce_ex__": reduce,
    }
    return type(host.__name__, (host,), members)


def _new_module(host: type, patch: Patch) -> nn.Module:
    return object.__new__(_patched_class(host, patch))


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the module's own `forward`. Accelerate's device maps move it, to wrap it."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def runs_forward_of(module: nn.Module, host: type[nn.Module]) -> bool:
    """Whether neither a subclass nor anything in the instance has replaced the `forward` of `host`."""
    forward = getattr(getattr(module, forward_slot(module)), "__func__", None)
    return forward is type(module).forward and inspect.unwrap(forward) is inspect.unwrap(host.forward)


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def _can_be_copied(function: Any) -> bool:
    """Whether `with_global` reaches the innermost function: each decorator must hold the next in its closure."""
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    cells = function.__closure__ or ()
    return inner is None or (any(cell.cell_contents is inner for cell in cells) and _can_be_copied(inner))


def with_global(function: Any, name: str, value: object) -> Forward:
    """A copy of `function`, and of the decorators around it, that sees `value` under the global `name`."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            CellType(with_global(inner, name, value)) if cell.cell_contents is inner else cell for cell in cells
        )
    else:
        # Given a `__name__`, Dynamo would look the globals up in the module of that name.
        scope = {key: each for key, each in scope.items() if key != "__name__"} | {name: value}
    # Dynamo keeps what it has compiled with the code object, so the copy needs its own.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Overlay:
    """Stands in for an object, with some other attributes."""

    def __init__(self, target: object, **attributes: object) -> None:
        self._target = target
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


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
