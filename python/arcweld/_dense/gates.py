"""An MLP's activation on the composed path, where it is a kernel of its own."""

from torch import Tensor

from arcweld._layer.activation import gate_arguments
from arcweld._library import Args, call_native

GATE_NAMES = tuple(gate_arguments("silu"))


def gating_of(args: Args) -> Args:
    return {name: args[name] for name in GATE_NAMES} | {"op": "mlp"}


def activate(gate_up: Tensor, gating: Args, out: Tensor) -> None:
    call_native("gated_activation_swiglu", {"gate": gate_up, "up": None, **gating, "out": out})


def differentiate_gate(
    gate_up: Tensor, gating: Args, grad_activated: Tensor, grad_gate_up: Tensor, activated: Tensor | None
) -> None:
    """It also makes the activation again."""
    widths = [grad_activated.shape[1]] * 2
    (gate, up), (grad_gate, grad_up) = gate_up.split(widths, 1), grad_gate_up.split(widths, 1)
    inputs = {"gate": gate, "up": up, **gating, "grad_out": grad_activated}
    call_native("gated_activation_both_ways", inputs | {"grad_gate": grad_gate, "grad_up": grad_up, "out": activated})
