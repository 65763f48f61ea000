"""Gives one module another `forward`, and leaves its class and every other instance alone.

The module moves to a subclass of the same name, as under FSDP2. A bound method in the instance would still point at the
original in `DataParallel`'s replicas, keep a deleted model's memory until the next collection, and bypass the
checkpointing that newer releases wrap around a class's `forward`.
"""

import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from arcweld.integrations._transformers.guards import Skip, runs_class_forward, warn_of_fallback
from arcweld.integrations._transformers.source import Forward
from arcweld.integrations.transformers import restore_module


@dataclass(frozen=True, eq=False)
class Patch:
    """A `forward` that does what the host's does.

    Attributes:
        part: The module's part in the report. None if it only helps another.
        layers: The children that it runs through the dense ops, which the report lists as "linear".
        plan: What a decoder layer needs to do some of the module's work itself.
        skipped: Why some of its work is left as it is: without a `part`, all but `layers`.
    """

    part: str | None
    forward: Forward
    layers: tuple[str, ...] = ()
    plan: object = None
    skipped: str | None = None


@dataclass(frozen=True, eq=False)
class _Swap:
    """What a subclass was made of. `dispatch` chooses between the patch and the host's `forward`."""

    host: type[nn.Module]
    original: Forward
    patch: Patch
    dispatch: Forward


def host_class(module: nn.Module) -> Any:
    swap = _swap_of(module)
    return type(module) if swap is None else swap.host


def is_on(module: nn.Module) -> bool:
    return _swap_of(module) is not None and bool(module._arcweld_is_on)


def running_patch(module: nn.Module) -> Patch | None:
    """The patch that the class's `forward` would run now."""
    swap = _swap_of(module)
    if swap is None or not module._arcweld_is_on or type(module).forward is not swap.dispatch:
        return None
    return swap.patch if swap.host.forward is swap.original else None


def install(module: nn.Module, patch: Patch) -> None:
    host, slot = host_class(module), forward_slot(module)
    subclass: Any = _subclass(host, host.forward, patch)
    if parametrize.is_parametrized(module) and type(module) is host:
        raise Skip("it is parametrized")
    if not _reaches(subclass.forward, dispatch := subclass._arcweld_swap.dispatch):
        raise Skip("something has replaced its class's forward")
    is_swapped = isinstance(module, subclass)
    will_reach = not is_swapped and runs_class_forward(module, slot)
    if not will_reach and not _reaches(getattr(module, slot), dispatch):
        raise Skip("something has replaced its forward")
    if not is_swapped:
        if _is_subclassed(module):
            raise Skip("it has changed since it was patched and then sharded")
        _move(module, subclass)
    vars(module)["_arcweld_is_on"] = True


def uninstall(module: nn.Module) -> None:
    """A class that something has made on top of ours stays, as does a wrapper that holds our `forward`."""
    vars(module).pop("_arcweld_is_on", None)
    if _swap_of(module) is not None and not _is_subclassed(module):
        _move(module, host_class(module))


def _move(module: nn.Module, cls: type[nn.Module]) -> None:
    slot = forward_slot(module)
    if slot in vars(module) and runs_class_forward(module, slot):
        vars(module)[slot] = MethodType(cls.forward, module)
    module.__class__ = cls


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the module's own `forward`. Accelerate's device maps move it, to wrap it."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def _swap_of(module: nn.Module) -> _Swap | None:
    # Not from the instance: PEFT's wrappers pass unknown attributes on to what they wrap.
    return getattr(type(module), "_arcweld_swap", None)


def _is_subclassed(module: nn.Module) -> bool:
    return _swap_of(module) is not None and "_arcweld_swap" not in vars(type(module))


def _reaches(function: Any, target: Forward) -> bool:
    function = getattr(function, "__func__", function)
    return function is target or (hasattr(function, "__wrapped__") and _reaches(function.__wrapped__, target))


@functools.cache
def _subclass(host: type[nn.Module], original: Forward, patch: Patch) -> type[nn.Module]:
    patched = patch.forward

    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_arcweld_is_on", False):
            if host.forward is original:
                return patched(self, *args, **kwargs)
            warn_of_fallback(f"each {host.__name__}", "something has replaced its class's forward")
        return host.forward(self, *args, **kwargs)

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return restore_module, (host,), module.__getstate__()

    # Dynamo keeps what it has compiled with the code object, and only so many versions with each.
    dispatch.__code__ = dispatch.__code__.replace()
    members = {
        # `Trainer` and `generate` read the signature.
        "forward": functools.wraps(original)(dispatch),
        "_arcweld_swap": _Swap(host, original, patch, dispatch),
        # An instance that `type(model)(config)` makes is a plain one.
        "_arcweld_is_on": False,
        "__module__": host.__module__,
        "__doc__": host.__doc__,
        "__reduce_ex__": reduce,
    }
    return type(host.__name__, (host,), members)
