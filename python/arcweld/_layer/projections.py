"""A block's linear layers, on PyTorch's own products, with less memory traffic and less kept for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from arcweld._arguments import autocast_operand
from arcweld._layer.activation import Swiglu, gated_activation, gated_activation_both_ways


def project_together(x: Tensor, layers: Sequence[nn.Linear]) -> tuple[Tensor, ...]:
    """Each layer's result for `x`. Backward's products add up the gradient of `x`, so no kernel has to."""
    return _project_together(autocast_operand(x), *_operands(layers))


def project_gated(gate: Tensor, up: Tensor, kind: str | Swiglu, layer: nn.Linear) -> Tensor:
    """`layer(gated_activation(gate, up, kind))`. Backward makes that activation again, along with its gradients."""
    return _project_gated(gate, up, kind, *_operands([layer]))


def _operands(layers: Sequence[nn.Linear]) -> list[Tensor | None]:
    """Weights and biases in turn."""
    return [each if each is None else autocast_operand(each) for layer in layers for each in (layer.weight, layer.bias)]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a bias PyTorch returns a view, which autograd wouldn't let the caller of a custom function write to."""
    out = nn.functional.linear(x, weight, bias)
    return out if bias is None else out.detach()


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _parameter_gradients(grad_out: Tensor, x: Tensor | None, wants_bias: bool) -> tuple[Tensor | None, Tensor | None]:
    """`x` is None for a frozen weight."""
    return None if x is None else grad_out.T @ _rows(x), grad_out.sum(0) if wants_bias else None


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(_linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        wants = ctx.needs_input_grad
        grad_outs = [_rows(each) for each in upstream]
        gradients: list[Tensor | None] = [None]
        if wants[0]:
            total = grad_outs[0] @ weights[0]
            for grad_out, weight in zip(grad_outs[1:], weights[1:], strict=True):
                total.addmm_(grad_out, weight)
            gradients[0] = total.view(*upstream[0].shape[:-1], total.shape[-1])
        for grad_out, wants_weight, wants_bias in zip(grad_outs, wants[1::2], wants[2::2], strict=True):
            gradients += _parameter_gradients(grad_out, x if wants_weight else None, wants_bias)
        return tuple(gradients)


class _GatedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str | Swiglu, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kind = kind
        return _linear(gated_activation(gate, up, kind), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        *_, wants_weight, wants_bias = ctx.needs_input_grad
        grad_gate, grad_up, activated = gated_activation_both_ways(gate, up, ctx.kind, grad_out @ weight)
        parameters = _parameter_gradients(_rows(grad_out), activated if wants_weight else None, wants_bias)
        return grad_gate, grad_up, None, *parameters


_project_together: Callable[..., tuple[Tensor, ...]] = _SharedInput.apply
_project_gated: Callable[..., Tensor] = _GatedInput.apply
