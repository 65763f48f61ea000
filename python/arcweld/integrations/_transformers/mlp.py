"""Gated MLPs, with their gate and up weights apart or merged."""

import functools
from typing import Any

from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld._layer.projections import project_gated, project_together
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    are_bare_linear,
    is_served,
    must_be_called,
    origin,
    warn_of_fallback,
)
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


def activation_kind(activation: Any) -> str | None:
    """What the ops call it, if it needn't be called."""
    cls = type(activation)
    kind = _KINDS.get((origin(getattr(cls, "forward", None)), cls.__name__))
    return None if kind is None or must_be_called(activation) else kind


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


def _mlp(x: Tensor, gate: Any, up: Any, activation: Any, down: Any) -> Any:
    if needs_gradient(x) and is_served(x) and are_bare_linear(gate, up, down) and (kind := activation_kind(activation)):
        gates, ups = project_together(x, (gate, up))
        return project_gated(gates, ups, kind, down)
    if activation_kind(activation) is None:
        warn_of_fallback("an MLP", _UNKNOWN_ACTIVATION)
        return down(activation(gate(x)) * up(x))
    return down(_gated(activation, gate(x), up(x)))


_PRODUCT = "self.ACT(self.GATE(X)) * self.UP(X)"
_WHOLE = "return FUSED(X, self.GATE, self.UP, self.ACT, self.DOWN)", _mlp
_RULES = {
    f"return self.DOWN({_PRODUCT})": _WHOLE,
    f"Y = self.DOWN({_PRODUCT}); return Y": _WHOLE,
    f"Y = {_PRODUCT}; return self.DOWN(Y)": _WHOLE,
    "G, U = X.chunk(2, dim=-1); Y = U * self.ACT(G); return self.DOWN(Y)": (
        "return self.DOWN(FUSED(self.ACT, X))",
        _merged_gated,
    ),
    # Experts that all see every token.
    "G, U = X.chunk(2, dim=-1); Y = torch.bmm(U * self.ACT(G), W); Y = Y.view(...); return Y": (
        "return torch.bmm(FUSED(self.ACT, X), W).view(...)",
        _merged_gated,
    ),
}


def plan_mlp(module: nn.Module) -> Patch | None:
    if hasattr(module, "experts"):
        return None  # Only a router round them.
    patch, name = _rewrite(host_class(module).forward)
    if activation_kind(getattr(module, name)) is None:
        raise Skip(_UNKNOWN_ACTIVATION)
    return patch


@functools.cache
def _rewrite(forward: Forward) -> tuple[Patch, str]:
    source = Source(forward)
    for pattern, (replacement, fused) in _RULES.items():
        if matches := source.replace(pattern, replacement, fused):
            return Patch("activation", source.build()), matches[0]["ACT"]
    raise Skip("it isn't a gated MLP that Arcweld knows")
