"""`linear`, direct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arcweld._dense.direct.admission import Tensors, admits, may_go_direct, parameters_of
from arcweld._dense.direct.node import Backward, define_node
from arcweld._dense.direct.products import OPERANDS, PACKED, Differentiation, layers_of, operands_of, scales_of
from arcweld._dense.layers import Linear
from arcweld._library import NativeFunction, is_recorded

run_linear = NativeFunction("linear", (*OPERANDS, "residual", "out"))
_node = define_node("direct_linear")


def direct_linear(by_ops: Callable[..., Tensor], x: Tensor, layer: Linear, residual: Tensor | None) -> Tensor | None:
    """`by_ops` takes the other arguments. `x` has the product's dtype."""
    if not may_go_direct(x, x.dtype) or (parameters := parameters_of([layer], x.dtype)) is None:
        return None
    if not admits(x, None, parameters, [residual]):
        return None
    operands, packed = operands_of(x, [layer])
    out = allocate_out(x, layer, residual)
    if is_recorded(x, *parameters, residual):
        backward = _Backward(by_ops, x.dtype, scales_of([layer]))
        out = _node((backward, out, (x, *parameters, *packed)), x, *parameters, residual)
    run_linear(*operands, residual, out)  # Checkpointing stops at the last save, and so may skip this.
    return out


def allocate_out(x: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
    return (x if residual is None else residual).new_empty(*x.shape[:-1], layer.weight.shape[0])


@dataclass
class _Backward(Backward):
    by_ops: Callable[..., Tensor]
    dtype: torch.dtype
    scales: Sequence[float]

    def differentiate(self, saved: Sequence[Any], needs: Sequence[bool], upstream: Sequence[Any]) -> Tensors:
        layer, x = Differentiation(upstream[0], self.dtype, saved, self.scales, needs[1:]), saved[0]
        return layer.input_gradient(x.shape) if needs[0] else None, *layer.parameter_gradients(x)

    def inputs(self, saved: Sequence[Any]) -> Tensors:
        return saved[:-PACKED]

    def repeat(self, *inputs: Any) -> Sequence[Tensor]:
        x, *parameters = inputs
        return [self.by_ops(x, *layers_of(parameters, self.scales), None)]
