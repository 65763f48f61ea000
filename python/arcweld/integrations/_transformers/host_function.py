"""A function of a modeling file that transformers writes in PyTorch, and may swap for another library's kernel."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from arcweld.integrations._transformers.formula import Formula, unwrap_kernel
from arcweld.integrations._transformers.guards import Skip, origin, warn_of_fallback
from arcweld.integrations._transformers.source import Forward, undecorated


@dataclass(frozen=True)
class HostFunction:
    """As `apply` found it.

    Attributes:
        function: What the file's global `name` held.
        plain: Its PyTorch code, without decorators.
        kernel_devices: The types of device on which an installed package takes its place.
    """

    name: str
    function: Any
    plain: Forward
    formula: Formula
    kernel_devices: tuple[str, ...]

    @staticmethod
    def called_by(caller: Forward, name: str) -> "HostFunction":
        if (function := undecorated(caller)[-1].__globals__.get(name)) is None:
            raise Skip(f"it doesn't call {name}")
        try:
            *decorators, plain = undecorated(unwrap_kernel(function))
        except Skip:
            raise Skip(_replaced(name)) from None
        helpers = {each: plain.__globals__.get(each) for each in plain.__code__.co_names}
        helpers = {each: helper for each, helper in helpers.items() if inspect.isfunction(helper)}
        if not all(origin(each).startswith("transformers.") for each in (plain, *helpers.values())):
            raise Skip(_replaced(name))
        devices: tuple[str, ...] = ()
        for held in (inspect.getclosurevars(each).nonlocals for each in decorators):
            if held.get("implementation", plain) is not plain:
                devices = tuple(held.get("supported_devices") or ("cpu", "cuda"))
        formula = Formula(helpers=tuple((plain, *each) for each in helpers.items()))
        return HostFunction(name, function, plain, formula, devices)

    def is_intact(self, function: Any, part: str) -> bool:
        """Whether the global, which is now `function`, is still what was found. It warns if not."""
        if function is self.function and self.formula.is_intact():
            return True
        warn_of_fallback(part, _replaced(self.name))
        return False

    def has_kernel(self, layer: nn.Module, x: Tensor) -> bool:
        """Whether this layer's call would reach another library's kernel: a package's, or the Hub's by `kernelize`."""
        return x.device.type in self.kernel_devices or self.has_hub_kernel(layer)

    def has_hub_kernel(self, layer: nn.Module) -> bool:
        if not isinstance(self.function, nn.Module):
            return False
        copies = layer.__dict__.get("_kernel_funcs", {}).values()
        return any(
            type(each) is type(self.function) and "forward" in each.__dict__ for each in (self.function, *copies)
        )


def _replaced(name: str) -> str:
    return f"something has replaced {name} or one of its helpers"
