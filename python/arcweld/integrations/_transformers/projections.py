"""A gated delta net's linear layers that share its input. Their backward products add up its gradient as they go."""

import ast
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import arcweld
from arcweld._arguments import needs_gradient
from arcweld._cublas import multiply, product
from arcweld._library import is_transformed
from arcweld.integrations._transformers.guards import is_served
from arcweld.integrations._transformers.linear import children_as_linear, is_autocast, project
from arcweld.integrations._transformers.source import Source

# A layer with so many times fewer outputs than inputs only waits for memory, and its weight is cheap to copy.
_NARROW = 8


def share_input(source: Source, children: tuple[str, ...]) -> tuple[str, ...]:
    """Has the children that take the input run together. Returns their names, or none if they can't."""
    x = source.tree.args.args[1].arg
    lines = list(map(ast.unparse, source.tree.body))
    calls = [
        (index, match[1])
        for index, line in enumerate(lines)
        if (match := re.fullmatch(rf"\w+ = self\.(\w+)\({x}\)", line)) and match[1] in children
    ]
    if len(calls) < 2 or any(len(source.find(f"self.{name}(X)")) != 1 for _, name in calls):
        return ()
    # Any other use between them might change it.
    if len(re.findall(rf"\b{x}\b", "\n".join(lines[calls[0][0] : calls[-1][0] + 1]))) != len(calls):
        return ()
    names = tuple(name for _, name in calls)
    together = functools.partial(_project_together, names)
    for index, name in enumerate(names):
        results = "_arcweld_projected" if index else f"(_arcweld_projected := FUSED(self, {x}))"
        source.replace(f"self.{name}({x})", f"{results}[{index}]", together)
    return names


def _project_together(names: tuple[str, ...], module: nn.Module, x: Tensor) -> list[Any]:
    # The compiler fuses the gradient's sums itself.
    weights = None if is_transformed() or not is_served(x) else _bare_weights(module, names, x)
    if weights is None:
        return [project(getattr(module, name), x) for name in names]
    if is_autocast(x):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    narrow = [index for index, weight in enumerate(weights) if _NARROW * len(weight) <= x.shape[-1]]
    narrow = narrow if len(narrow) > 1 else []
    wide = [index for index in range(len(weights)) if index not in narrow]
    # The narrow ones first: the first product only writes the gradient, and the wide ones have time to read it too.
    joined = [torch.cat([weights[index] for index in narrow])] if narrow else []
    operands = [*joined, *(weights[index] for index in wide)]
    outs = list(_Products.apply(x, *operands) if needs_gradient(x) else (arcweld.linear(x, each) for each in operands))
    if narrow:
        outs[:1] = torch.split(outs[0], [len(weights[index]) for index in narrow], -1)
    by_index = dict(zip(narrow + wide, outs, strict=True))
    return [by_index[index] for index in range(len(weights))]


def _bare_weights(module: nn.Module, names: tuple[str, ...], x: Tensor) -> list[Tensor] | None:
    """None if a layer has a bias, an adapter or a precision, or has to be called."""
    if (children := children_as_linear(module, names)) is None or children[1] is not None:
        return None
    layers = children[0]
    if any(layer.bias is not None or layer.lora is not None for layer in layers):
        return None
    weights = [layer.weight for layer in layers]
    return weights if len({weight.dtype for weight in weights}) == 1 else None


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        return tuple(arcweld.linear(x, weight) for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_x = grad_outs[0].new_empty((*grad_outs[0].shape[:-1], weights[0].shape[1]))
        total, grad_weights = grad_x.flatten(0, -2), []
        for index, (grad_out, weight) in enumerate(zip(grad_outs, weights, strict=True)):
            rows = grad_out.flatten(0, -2)
            multiply(rows, weight.to(rows.dtype), total, total if index else None)
            is_trained = ctx.needs_input_grad[1 + index]
            grad_weights.append(product(rows.T, x.flatten(0, -2), rows.dtype) if is_trained else None)
        return grad_x, *grad_weights
