"""Activations, plain and gated."""

from typing import Any

from torch import Tensor

from arcweld._arguments import OPTIONAL_TENSOR, STRING, TENSOR, require
from arcweld._library import (
    allocate_gradient,
    allocate_like,
    call_native,
    define_op,
    restore_arguments,
    save_inputs,
)


def activation(x: Tensor, kind: str = "silu") -> Tensor:
    """`f(x)`, computed in float32 and rounded once.

    Args:
        x: Of any shape, in bfloat16, float16 or float32.
        kind: "silu", "gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid" or "identity".
    """
    require("activation", TENSOR, x=x)
    require("activation", STRING, kind=kind)
    out: Tensor = _activation(x, kind)
    return out


def gated_activation(gate: Tensor, up: Tensor | None = None, kind: str = "silu") -> Tensor:
    """`f(gate) * up`, computed in float32 and rounded once. Only the inputs are kept for backward.

    Args:
        gate: Of any shape, in bfloat16, float16 or float32. Without `up` it is `[..., 2 * F]`, gate half first, and
            the result is `[..., F]`.
        up: Of the same shape and dtype.
        kind: As for `activation`.
    """
    require("gated_activation", TENSOR, gate=gate)
    require("gated_activation", OPTIONAL_TENSOR, up=up)
    require("gated_activation", STRING, kind=kind)
    out: Tensor = _gated(gate, up, kind)
    return out


def _allocate_gated(gate: Tensor, up: Tensor | None, _kind: str) -> Tensor:
    """Takes any shape: C++ refuses a wrong one by name."""
    is_merged = up is None and gate.ndim > 0
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if is_merged else gate.shape)


def _allocate_gradients(
    gate: Tensor, up: Tensor | None, _kind: str, _grad_out: Tensor, wants_gate: bool, wants_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    return allocate_gradient(gate, wants_gate), allocate_gradient(up, wants_up)


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
    return _activation_backward(*restore_arguments(ctx), grad_out), None


def _differentiate_gated(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_gated_backward(*restore_arguments(ctx), grad_out, *ctx.needs_input_grad[:2]), None


_activation = define_op(
    "activation(Tensor x, str kind) -> Tensor",
    allocate=allocate_like,
    run=lambda out, *args: call_native("activation", *args, out),
    setup_context=save_inputs,
    backward=_differentiate,
)
_activation_backward = define_op(
    "activation_backward(Tensor x, str kind, Tensor grad_out) -> Tensor",
    allocate=allocate_like,
    run=lambda grad_x, *args: call_native("activation_backward", *args, grad_x),
)
_gated = define_op(
    "gated_activation(Tensor gate, Tensor? up, str kind) -> Tensor",
    allocate=_allocate_gated,
    run=lambda out, *args: call_native("gated_activation", *args, out),
    setup_context=save_inputs,
    backward=_differentiate_gated,
)
_gated_backward = define_op(
    "gated_activation_backward(Tensor gate, Tensor? up, str kind, Tensor grad_out, bool wants_gate, bool wants_up) "
    "-> (Tensor? grad_gate, Tensor? grad_up)",
    allocate=_allocate_gradients,
    run=lambda gradients, *args: call_native("gated_activation_backward", *args[:-2], *gradients),
)
gated_activation_both_ways = define_op(
    "gated_activation_both_ways(Tensor gate, Tensor up, str kind, Tensor grad_out) "
    "-> (Tensor grad_gate, Tensor grad_up, Tensor out)",
    allocate=lambda gate, *_: tuple(allocate_like(gate) for _ in range(3)),
    run=lambda results, *args: call_native("gated_activation_both_ways", *args, *results),
)
