"""Activations, plain and gated."""

from torch import Tensor

from arcweld._library import Args, Op, like


def activation(x: Tensor, kind: str = "silu") -> Tensor:
    """`f(x)`, computed in float32 and rounded once.

    Args:
        x: Of any shape, in bfloat16, float16 or float32.
        kind: "silu", "gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid" or "identity".
    """
    out: Tensor = _activation(x=x, kind=kind)
    return out


def gated_activation(gate: Tensor, up: Tensor | None = None, kind: str = "silu") -> Tensor:
    """`f(gate) * up`, computed in float32 and rounded once. Only the inputs are kept for backward.

    Args:
        gate: Of any shape, in bfloat16, float16 or float32. Without `up` it is `[..., 2 * F]`, gate half first, and
            the result is `[..., F]`.
        up: Of the same shape and dtype.
        kind: As for `activation`.
    """
    out: Tensor = _gated(gate=gate, up=up, kind=kind)
    return out


def gated_activation_both_ways(gate: Tensor, up: Tensor, kind: str, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and forward's result again."""
    results = _gated_both_ways(gate=gate, up=up, kind=kind, grad_out=grad_out)
    return results["grad_gate"], results["grad_up"], results["out"]


def _allocate_gated(args: Args) -> Tensor:
    gate: Tensor = args["gate"]
    is_merged = args["up"] is None and gate.ndim > 0
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if is_merged else gate.shape)


_activation = Op(
    "activation(Tensor x, str kind) -> Tensor out",
    results={"out": like("x")},
    backward=Op("activation_backward(Tensor x, str kind, Tensor grad_out) -> Tensor grad_x"),
)
_GATED = "Tensor gate, Tensor? up, str kind"
_gated = Op(
    f"gated_activation({_GATED}) -> Tensor out",
    results={"out": _allocate_gated},
    backward=Op(
        f"gated_activation_backward({_GATED}, Tensor grad_out, bool wants_grad_gate, bool wants_grad_up)"
        " -> (Tensor? grad_gate, Tensor? grad_up)"
    ),
)
_gated_both_ways = Op(
    "gated_activation_both_ways(Tensor gate, Tensor up, str kind, Tensor grad_out)"
    " -> (Tensor grad_gate, Tensor grad_up, Tensor out)",
    results={"out": like("gate")},
)
