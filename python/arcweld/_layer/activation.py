"""Activations, plain and gated."""

from dataclasses import dataclass

from torch import Tensor

from arcweld._arguments import BOOL, NUMBER, TENSOR, require
from arcweld._library import Args, Op, like

_MOST_DIMENSIONS = 8


@dataclass(frozen=True, kw_only=True)
class Swiglu:
    """A `kind` of gated activation: `silu(gate) * up`, clamped. With `g = min(gate, gate_limit)`, it is

        min(g * sigmoid(alpha * g), activation_limit) * (clamp(up, -up_limit, up_limit) + up_offset)

    A limit is positive, or None for no clamp. A gradient passes a clamp up to and at its limit.
    """

    alpha: float = 1.0
    gate_limit: float | None = None
    activation_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        require("Swiglu", NUMBER, alpha=self.alpha, up_offset=self.up_offset)


# Without `alpha`, the gate is plain `kind`.
GATE_SCHEMA = "str kind, float? alpha, float? gate_limit, float? activation_limit, float? up_limit, float? up_offset"
_PLAIN_GATE = dict.fromkeys(vars(Swiglu()))


def gate_arguments(kind: str | Swiglu) -> Args:
    """Those of `GATE_SCHEMA`."""
    if isinstance(kind, Swiglu):
        return {"kind": "silu", **{name: getattr(kind, name) for name in _PLAIN_GATE}}
    return {"kind": kind, **_PLAIN_GATE}


def activation(x: Tensor, kind: str = "silu") -> Tensor:
    """`f(x)`, computed in float32 and rounded once.

    Args:
        x: Of any shape, in bfloat16, float16 or float32.
        kind: "silu", "gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid" or "identity".
    """
    out: Tensor = _activation(x=x, kind=kind)
    return out


def gated_activation(
    gate: Tensor, up: Tensor | None = None, kind: str | Swiglu = "silu", *, interleaved: bool = False
) -> Tensor:
    """`f(gate) * up`, computed in float32 and rounded once. Only the inputs are kept for backward.

    Args:
        gate: Of any shape, in bfloat16, float16 or float32. Without `up` it is `[..., 2 * F]`, gate half first, and
            the result is `[..., F]`.
        up: Of the same shape and dtype.
        kind: As for `activation`, or a `Swiglu`.
        interleaved: Whether those `2 * F` are gate, up, gate, up, and so on.
    """
    if interleaved is not False:
        pairs = _as_pairs(gate, up, interleaved)
        return gated_activation(pairs, None, kind).view(*gate.shape[:-1], pairs.shape[-2])
    if isinstance(kind, Swiglu):
        out: Tensor = _swiglu(gate=gate, up=up, **gate_arguments(kind))
    else:
        out = _gated(gate=gate, up=up, kind=kind)
    return out


def _as_pairs(gate: Tensor, up: Tensor | None, interleaved: bool) -> Tensor:
    """`[..., F, 2]`, in which a pair is a merged row of its own."""
    require("gated_activation", BOOL, interleaved=interleaved)
    require("gated_activation", TENSOR, gate=gate)
    if up is not None:
        raise ValueError("gated_activation: up must be left out when gate is interleaved, but was given")
    if gate.ndim == 0 or gate.shape[-1] % 2 != 0:
        raise ValueError(
            f"gated_activation: an interleaved gate must have an even last dimension, but has shape {list(gate.shape)}"
        )
    pairs: Tensor = gate.unflatten(-1, (gate.shape[-1] // 2, 2))
    return pairs.flatten(0, 1) if gate.ndim == _MOST_DIMENSIONS else pairs


def _allocate_gated(args: Args) -> Tensor:
    gate: Tensor = args["gate"]
    is_merged = args["up"] is None and gate.ndim > 0
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if is_merged else gate.shape)


def _declare_gated(name: str, kind: str) -> Op:
    backward = Op(
        f"{name}_backward(Tensor gate, Tensor? up, {kind}, Tensor grad_out, bool wants_grad_gate, bool wants_grad_up)"
        " -> (Tensor? grad_gate, Tensor? grad_up)"
    )
    return Op(
        f"{name}(Tensor gate, Tensor? up, {kind}) -> Tensor out", results={"out": _allocate_gated}, backward=backward
    )


_activation = Op(
    "activation(Tensor x, str kind) -> Tensor out",
    results={"out": like("x")},
    backward=Op("activation_backward(Tensor x, str kind, Tensor grad_out) -> Tensor grad_x"),
)
_gated = _declare_gated("gated_activation", "str kind")
# An op of its own, since each argument costs a call time on the host.
_swiglu = _declare_gated("gated_activation_swiglu", GATE_SCHEMA)
