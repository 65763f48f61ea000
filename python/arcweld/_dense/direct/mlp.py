"""`mlp`, direct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arcweld._dense.direct.admission import Tensors, admits, may_go_direct, parameters_of
from arcweld._dense.direct.entry import NormSettings, as_norm, differentiate_entry, enter
from arcweld._dense.direct.linear import allocate_out, run_linear
from arcweld._dense.direct.node import Backward, define_node
from arcweld._dense.direct.products import (
    OPERANDS,
    PACKED,
    PER_LAYER,
    UPSTREAM,
    Differentiation,
    layers_of,
    operands_of,
    scales_of,
)
from arcweld._dense.gates import GATE_NAMES
from arcweld._dense.layers import Linear, Norm
from arcweld._dense.spent import is_spent
from arcweld._library import Args, NativeFunction, is_recorded

_gated = NativeFunction("gated_linear", (*OPERANDS, *GATE_NAMES, "op", "gate_up", "activated"))
_gated_backward = NativeFunction(
    "gated_linear_backward", (*UPSTREAM, *GATE_NAMES, "gate_up", "grad_gate_up", "activated")
)
_node = define_node("direct_mlp")
# `is_spent` needs a tensor that requires a gradient, and autograd would keep a leaf alive. This node never runs.
_with_history = define_node("gate_up")
# Where the down layer's parameters start among the inputs, and the gate and up among what is saved.
_DOWN, _GATE_UP = -PER_LAYER, -(1 + PER_LAYER + PACKED)


def direct_mlp(
    by_ops: Callable[..., Tensor],
    x: Tensor,
    firsts: Sequence[Linear],
    down: Linear,
    gating: Args,
    norm: Norm | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """`by_ops` takes the other arguments. `firsts` are the gate and up, or one layer of both."""
    if not may_go_direct(x, dtype):
        return None
    first, last = parameters_of(firsts, dtype), parameters_of([down], dtype)
    if first is None or last is None or not admits(x, norm, first, [*last, residual]):
        return None
    entry = enter(x, norm, dtype)
    adds_x = residual is x and entry.norm is not None and x.requires_grad
    inputs = entry.x, entry.weight, *first, *last, None if adds_x else residual

    operands, packed = operands_of(entry.normed, firsts)
    if len(firsts) == 1:
        operands[3:7] = _halves(*operands[3:5])
    rows, width = x.shape[:-1], down.weight.shape[1]
    gate_up = entry.normed.new_empty(*rows, 2 * width) if is_recorded(*inputs) else None
    activated = entry.normed.new_empty(*rows, width)
    _gated(*operands, *gating.values(), "mlp", gate_up, activated)

    operands, down_packed = operands_of(activated, [down])
    out = allocate_out(activated, down, residual)
    if gate_up is not None:
        gate_up = _with_history((None, gate_up, ()), *inputs)
        backward = _Backward(by_ops, dtype, entry.norm, scales_of([*firsts, down]), gating, adds_x)
        out = _node((backward, out, (*entry.kept(first), *first, *packed, gate_up, *last, *down_packed)), *inputs)
    run_linear(*operands, residual, out)  # Checkpointing stops at the last save, and so may skip this.
    return out


def _halves(weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    biases = (None, None) if bias is None else bias.detach().chunk(2)
    return [each for pair in zip(weight.detach().chunk(2), biases, strict=True) for each in pair]


@dataclass
class _Backward(Backward):
    by_ops: Callable[..., Tensor]
    dtype: torch.dtype
    norm: NormSettings
    scales: Sequence[float]
    gating: Args
    adds_x: bool
    """Whether the residual is `x`, whose two gradients the norm's backward then adds up."""

    def differentiate(self, saved: Sequence[Any], needs: Sequence[bool], upstream: Sequence[Any]) -> Tensors:
        (grad_out,), gate_up = upstream, saved[_GATE_UP]
        grad_gate_up = gate_up if is_spent(gate_up) else torch.empty_like(gate_up)
        down = Differentiation(grad_out, self.dtype, saved[_GATE_UP:], self.scales[-1:], needs[_DOWN:])
        shape = gate_up.shape
        activated = gate_up.new_empty(shape[:-1].numel(), shape[-1] // 2) if down.needs_input() else None
        _gated_backward(*down.operands(), *self.gating.values(), gate_up, grad_gate_up, activated)
        last = down.parameter_gradients(activated)
        del down, activated
        firsts = Differentiation(grad_gate_up, self.dtype, saved[2:_GATE_UP], self.scales[:-1], needs[2:_DOWN])
        return *differentiate_entry(firsts, saved[:3], self.norm, needs, grad_out if self.adds_x else None), *last

    def inputs(self, saved: Sequence[Any]) -> Tensors:
        x, weight, normed, *first = saved[: _GATE_UP - PACKED]
        return normed if x is None else x, weight, *first, *saved[_GATE_UP + 1 : -PACKED]

    def repeat(self, *inputs: Any) -> Sequence[Tensor]:
        x, weight, *parameters = inputs
        *firsts, down = layers_of(parameters, self.scales)
        norm, residual = as_norm(weight, self.norm), x if self.adds_x else None
        return [self.by_ops(x, firsts, down, self.gating, norm, residual, self.dtype)]
