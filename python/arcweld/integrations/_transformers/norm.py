"""RMSNorm and LayerNorm in any of their spellings, and RMSNorm with the residual sum before it."""

import contextlib
import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld._dense.precisions import PRECISIONS
from arcweld.integrations._transformers.formula import Formula, read_formula
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    agree,
    is_hooked,
    is_served,
    origin,
    parameter_of,
    probing,
    warn_of_fallback,
)
from arcweld.integrations._transformers.inner_norm import rewrite_norm
from arcweld.integrations._transformers.linear import is_autocast
from arcweld.integrations._transformers.source import Forward
from arcweld.integrations._transformers.swap import Patch, host_class, running_patch

_Settings = tuple[tuple[str, Any], ...]
_PROBED_WIDTH, _PROBED_GROUP = 12, 4


@dataclass(frozen=True)
class _Norm:
    """A norm's `forward`, as the probe found it.

    Attributes:
        settings: The module's other attributes that the host's code reads, with the values that were probed.
        eps: The name of that attribute. `group` is the name of the groups' width, if it normalises in groups.
        promotes: Whether the weight's dtype has a say in the result's.
        subtracts_mean: Whether it is a LayerNorm.
        gate: The kind of activation that a second input goes through, if there is one.
        gates_input: Whether that multiplies the input, as in Mamba, and not the result.
    """

    host: Forward
    formula: Formula
    settings: _Settings
    eps: str
    group: str | None
    has_weight: bool
    promotes: bool
    zero_centered: bool
    subtracts_mean: bool
    gate: str | None
    gates_input: bool

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        weight = self.weight_of(module)
        if kwargs or len(args) != (1 if self.gate is None else 2):
            cause: str | None = "it is called with other arguments"
        else:
            cause = self.input_obstacle(*args) or self.obstacle(module, weight, args[0].shape[-1:])
        if cause is None:
            return self.compute(module, weight, *args)
        warn_of_fallback("a norm", cause)
        return self.host(module, *args, **kwargs)

    def weight_of(self, module: Any) -> Tensor | None:
        return parameter_of(module, "weight") if self.has_weight else None

    def input_obstacle(self, x: Tensor, gate: Tensor | None = None) -> str | None:
        if not is_served(x):
            return UNSERVED
        if self.gate is not None and (gate is None or not is_served(gate) or gate.shape != x.shape):
            return "its gate isn't like its input"
        return None

    def obstacle(self, module: Any, weight: Tensor | None, row_shape: tuple[int, ...]) -> str | None:
        if self.has_weight and not is_served(weight):
            return UNSERVED
        if weight is not None and weight.shape != row_shape:
            return "its weight isn't one row"
        for name, value in self.settings:
            if getattr(module, name) != value:
                return f"its {name} has changed since apply"
        return None if self.formula.is_intact(module) else "something has replaced one of its methods"

    def out_dtype(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        is_promoted = self.promotes and weight is not None and weight.dtype != x.dtype
        return torch.float32 if is_promoted else x.dtype

    def compute(self, module: Any, weight: Tensor | None, x: Tensor, gate: Tensor | None = None) -> Tensor:
        eps, dtype = getattr(module, self.eps), self.out_dtype(x, weight)
        if self.gates_input and gate is not None and self.gate is not None:
            # The product may be beyond float16's range.
            common = torch.bfloat16 if x.dtype == gate.dtype == torch.bfloat16 else torch.float32
            x, gate = arcweld.gated_activation(gate.to(common), x.to(common), self.gate), None
        if self.subtracts_mean:
            return arcweld.layer_norm(x, weight, None, eps, zero_centered=self.zero_centered, out_dtype=dtype)
        if self.group is not None and weight is not None:
            groups = x.unflatten(-1, (-1, getattr(module, self.group)))
            normed = arcweld.rms_norm(groups, None, eps, out_dtype=torch.float32).flatten(-2)
            return (normed * (weight.float() + self.zero_centered)).to(dtype)
        if gate is None or self.gate is None or self.gate == "silu":
            return arcweld.rms_norm(x, weight, eps, zero_centered=self.zero_centered, out_dtype=dtype, gate=gate)
        normed = arcweld.rms_norm(x, weight, eps, zero_centered=self.zero_centered, out_dtype=gate.dtype)
        return arcweld.gated_activation(gate, normed, self.gate).to(dtype)


def plan_norm(module: nn.Module) -> Patch | None:
    host = host_class(module)
    if origin(host.forward).startswith(("torch.", "arcweld.")):
        return None  # One kernel already.
    try:
        return _plan_whole_norm(module, host)
    except Skip:
        if patch := rewrite_norm(host.forward, _is_gated(host.forward)):
            return patch
        raise


def _is_gated(forward: Forward) -> bool:
    return len(inspect.signature(forward).parameters) > 2


def _plan_whole_norm(module: nn.Module, host: Any) -> Patch:
    formula = read_formula(host.forward, host)
    values = {name: getattr(module, name) for name in formula.attributes if hasattr(module, name)}
    weight = values.pop("weight") if isinstance(values.get("weight"), Tensor) else None
    eps = next((name for name, value in values.items() if "eps" in name and isinstance(value, float)), None)
    is_setting = (isinstance(value, bool | int | float | str | None) for value in values.values())
    if eps is None or not all(is_setting) or (weight is not None and weight.ndim != 1):
        raise Skip("it isn't a norm with one row of weights")
    group = next((name for name, value in values.items() if "group" in name and type(value) is int), None)
    settings = tuple((name, value) for name, value in values.items() if name not in (eps, group))
    patch = _identify(host, host.forward, formula, settings, eps, group, weight is not None)
    if not formula.is_intact(module):
        raise Skip("something has replaced one of its methods")
    return patch


@functools.cache
def _identify(
    host: type[nn.Module],
    forward: Forward,
    formula: Formula,
    settings: _Settings,
    eps: str,
    group: Any,
    has_weight: bool,
) -> Patch:
    is_gated, either = _is_gated(forward), (False, True)
    with probing() as generator:
        x, gate = torch.randn(2, 4, 5, _PROBED_WIDTH, generator=generator, dtype=torch.float32)
        weight = torch.randn(_PROBED_WIDTH, generator=generator, dtype=torch.float32) if has_weight else None
        inputs, module = (x, gate) if is_gated else (x,), object.__new__(host)
        vars(module).update(settings, **{"weight": weight, eps: 0.3, group or "group": _PROBED_GROUP})
        try:
            trials = [(inputs, forward(module, *inputs))]
            # It may count dimensions from the first. With another rank the host's code may raise, but may not differ.
            with contextlib.suppress(Exception):
                trials.append((deeper := tuple(each[None] for each in inputs), forward(module, *deeper)))
            promotes = forward(module, *(each.bfloat16() for each in inputs)).dtype == torch.float32
            vars(module)["weight"] = weight if weight is None else weight.bfloat16()
            keeps_dtype = forward(module, *inputs).dtype == torch.float32 and (has_weight or not promotes)
        except Exception as error:
            raise Skip(f"it can't be tried on a small input: {error}") from error
        gates = itertools.product(("silu", "sigmoid"), either) if is_gated else [(None, False)]
        for zero_centered, subtracts_mean, gating in itertools.product(either, either, gates):
            norm = _Norm(
                forward, formula, settings, eps, group, has_weight, promotes, zero_centered, subtracts_mean, *gating
            )
            if keeps_dtype and all(agree(norm.compute(module, weight, *given), result) for given, result in trials):
                return Patch("norm", norm)
    raise Skip("it doesn't compute a norm that Arcweld has")


def absorbable(module: nn.Module) -> _Norm | None:
    """The norm that the module computes, if a layer may compute that without calling it."""
    patch = running_patch(module)
    if patch is None or not isinstance(norm := patch.forward, _Norm) or is_hooked(module):
        return None
    return norm if norm.gate is None and norm.group is None and not norm.subtracts_mean else None


def add_and_normalise(residual: Tensor, x: Tensor, module: Any) -> tuple[Tensor, Tensor]:
    if (norm := absorbable(module)) is None:
        cause: str | None = "the norm after it is hooked, wrapped or replaced"
    else:
        weight = norm.weight_of(module)
        cause = norm.obstacle(module, weight, residual.shape[-1:]) if is_served(x) and is_served(residual) else UNSERVED
        if cause is None and x.shape == residual.shape and residual.dtype in (x.dtype, torch.float32):
            eps, dtype = getattr(module, norm.eps), norm.out_dtype(residual, weight)
            return arcweld.add_rms_norm(x, residual, weight, eps, zero_centered=norm.zero_centered, out_dtype=dtype)
    warn_of_fallback("a residual sum", cause or "its terms differ in shape or dtype")
    total = residual + x
    return module(total), total


def normalise_and_pass(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """`module(x)`, and `x` as the residual. The norm's backward then adds up the two gradients."""
    norm = as_norm(module, x.shape[-1]) if is_served(x) and x.ndim else None
    if norm is None or (whole := absorbable(module)) is None:
        return module(x), x
    args, residual = PRECISIONS[None].enter(x, norm, whole.out_dtype(x, norm.weight), [], passes_on=True)
    return args["x"], residual


def as_norm(module: Any, width: int) -> arcweld.Norm | None:
    """What the module computes on rows of that width, if an op may compute that without calling it."""
    if (norm := absorbable(module)) is None:
        return None
    weight = norm.weight_of(module)
    return (
        None
        if norm.obstacle(module, weight, (width,))
        else arcweld.Norm(weight, getattr(module, norm.eps), norm.zero_centered)
    )


def as_input_norm(module: Any, x: Tensor) -> arcweld.Norm | None:
    """Likewise ahead of a product, whose dtype outside autocast is then that of `x`."""
    if not is_served(x) or x.ndim == 0 or (norm := as_norm(module, x.shape[-1])) is None:
        return None
    if norm.weight is None or norm.weight.dtype == x.dtype or is_autocast(x):
        return norm
    whole = absorbable(module)
    return norm if whole is not None and whole.out_dtype(x, norm.weight) == x.dtype else None
