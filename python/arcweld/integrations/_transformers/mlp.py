"""Gated MLPs, with their gate and up weights apart or merged."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.gates import UNKNOWN_GATE, Gate, read_gate
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    child_of,
    is_served,
    must_be_called,
    origin,
    warn_of_fallback,
)
from arcweld.integrations._transformers.linear import children_as_linear, linear_children, project, route
from arcweld.integrations._transformers.source import Forward, Source
from arcweld.integrations._transformers.swap import Patch, host_class

_KINDS = {
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("torch.nn.modules.activation", "Sigmoid"): "sigmoid",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
    ("transformers.activations", "ReLUSquaredActivation"): "squared_relu",
    ("transformers.activations", "SiLUActivation"): "silu",
}
_UNKNOWN_ACTIVATION = "its activation is hooked, or isn't one that Arcweld has"


def _clamp_passes_gradient_at_limit() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=1), x)[0])


# Many 16-bit values are exactly at a limit. Where PyTorch gives those no gradient, a limit just below does the same.
_LIMIT_FACTOR = 1.0 if _clamp_passes_gradient_at_limit() else 1 - torch.finfo(torch.float32).eps


def activation_kind(activation: Any) -> str | None:
    """What the ops call it, if it needn't be called."""
    cls = type(activation)
    kind = _KINDS.get((origin(getattr(cls, "forward", None)), cls.__name__))
    return None if kind is None or must_be_called(activation) else kind


def gate_kind(gate: Gate, module: nn.Module) -> str | arcweld.Swiglu | None:
    """What the ops call it, with the module's settings as they are now."""
    kind = "silu" if gate.activation is None else activation_kind(child_of(module, gate.activation))
    settings = {}
    for name, setting in gate.settings:
        value = getattr(module, setting) if isinstance(setting, str) else setting
        if type(value) in (int, float) and value > 0:
            settings[name] = value * _LIMIT_FACTOR if name.endswith("_limit") else value
        elif value is not None or setting not in gate.optional:
            return None
    if not settings:
        return kind
    return arcweld.Swiglu(**settings) if kind == "silu" else None


def _obstacle(gate: Gate, module: nn.Module) -> str:
    if gate.activation is not None and activation_kind(getattr(module, gate.activation)) is None:
        return _UNKNOWN_ACTIVATION
    return "it clamps another activation than SiLU, or its settings aren't positive numbers"


def _gated(activation: Any, gate: Tensor, up: Tensor) -> Any:
    kind = activation_kind(activation)
    if kind is not None and is_served(gate) and is_served(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        return arcweld.gated_activation(gate, up, kind)
    warn_of_fallback("an MLP", _UNKNOWN_ACTIVATION if kind is None else UNSERVED)
    return activation(gate) * up


def _merged_gated(activation: Any, gate_up: Tensor) -> Any:
    """Not by halves, whose gradients autograd would have to join."""
    if (kind := activation_kind(activation)) is not None and is_served(gate_up):
        return arcweld.gated_activation(gate_up, None, kind)
    return _gated(activation, *gate_up.chunk(2, -1))


class Mlp(NamedTuple):
    """The arguments of `mlp` that a module holds."""

    gate: arcweld.Linear
    up: arcweld.Linear | None
    down: arcweld.Linear
    kind: str | arcweld.Swiglu
    precision: str | None

    def run(self, x: Tensor, norm: arcweld.Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return arcweld.mlp(
            x, self.gate, self.up, self.down, kind=self.kind, norm=norm, residual=residual, precision=self.precision
        )


def as_mlp(gate: Gate, module: nn.Module) -> Mlp | None:
    """None if one of its children has to be called, or its gate and up don't lie as the op takes them."""
    if gate.interleaved or (kind := gate_kind(gate, module)) is None:
        return None
    if (children := children_as_linear(module, gate.layers)) is None:
        return None
    layers, precision = children
    if len(layers) == 2:
        return Mlp(layers[0], None, layers[1], kind, precision)
    first, up, down = layers
    return Mlp(first, up, down, kind, precision) if first.weight.shape == up.weight.shape else None


def _run_whole(gate: Gate, module: nn.Module, x: Tensor) -> Any:
    """All of a `forward` that `read_gate` has read. None leaves the call to the host's code."""
    if is_served(x) and (block := as_mlp(gate, module)) is not None:
        return block.run(x)
    if (kind := gate_kind(gate, module)) is None or not is_served(x):
        warn_of_fallback("an MLP", _obstacle(gate, module) if kind is None else UNSERVED)
        return None
    *firsts, down = (getattr(module, name) for name in gate.layers)
    projected = [project(layer, x) for layer in firsts]
    gates, ups = projected if len(projected) == 2 else (projected[0], None)
    if all(is_served(each) and (each.shape, each.dtype) == (gates.shape, gates.dtype) for each in projected):
        return project(down, arcweld.gated_activation(gates, ups, kind, interleaved=gate.interleaved))
    warn_of_fallback("an MLP", UNSERVED)  # Its layers have run, so the host's code can't start again.
    return project(down, arcweld.reference.gated_activation(gates, ups, kind, interleaved=gate.interleaved))


def _run_product(module: nn.Module, x: Tensor, gate: str, up: str, activation: str, down: str) -> Any:
    """The end of a `forward` that does more before it."""
    if (out := _run_whole(Gate((gate, up, down), activation=activation), module, x)) is not None:
        return out
    opened = getattr(module, activation)(project(getattr(module, gate), x))
    return project(getattr(module, down), opened * project(getattr(module, up), x))


_PRODUCT = "self.ACT(self.GATE(X)) * self.UP(X)"
_WHOLE = "return FUSED(self, X, 'GATE', 'UP', 'ACT', 'DOWN')", _run_product
_RULES = {
    f"return self.DOWN({_PRODUCT})": _WHOLE,
    f"Y = self.DOWN({_PRODUCT}); return Y": _WHOLE,
    f"Y = {_PRODUCT}; return self.DOWN(Y)": _WHOLE,
    "G, U = X.chunk(2, dim=-1); Y = U * self.ACT(G); return self.DOWN(Y)": (
        "return self.DOWN(FUSED(self.ACT, X))",
        _merged_gated,
    ),
}


def plan_mlp(module: nn.Module) -> Patch | None:
    if hasattr(module, "experts"):
        return None  # Only a router round them.
    patch, gate = _rewrite(host_class(module).forward, linear_children(module))
    if gate_kind(gate, module) is None:
        raise Skip(_obstacle(gate, module))
    return patch


@functools.cache
def _rewrite(forward: Forward, children: tuple[str, ...]) -> tuple[Patch, Gate]:
    source = Source(forward)
    layers = tuple(name for name in children if source.find(f"self.{name}(X)"))
    try:
        if not (gate := read_gate(source.function)).layers:
            raise Skip(UNKNOWN_GATE)
    except Skip:
        for pattern, (replacement, fused) in _RULES.items():
            if matches := source.replace(pattern, replacement, fused):
                route(source, layers)
                return Patch("activation", source.build(), layers), Gate(activation=matches[0]["ACT"])
        raise
    route(source, layers)
    x = source.tree.args.args[1].arg
    statement = f"if (_arcweld_out := FUSED(self, {x})) is not None: return _arcweld_out"
    source.prepend(statement, functools.partial(_run_whole, gate))
    return Patch("activation", source.build(), layers, gate if source.is_undecorated else None), gate
