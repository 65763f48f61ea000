"""A step's floor: only the work that no implementation avoids, back to back on random data."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from arcweld.bench._clock import Action
from arcweld.bench._scaled_mm import ScaledProducts
from arcweld.bench._step.census import Attention, Part, Product

NAME = "bare products, attention and AdamW"

_Normal = Callable[..., Tensor]


def _product(part: Product, normal: _Normal) -> Action:
    # An odd row stride would slow cuBLAS several times over, and make the floor easy to beat.
    width = -(-part.width // 64) * 64
    x, weight = normal(part.rows, part.depth), normal(width, part.depth).mul_(part.depth**-0.5)
    y, grad_x = x.new_empty(part.rows, width), torch.empty_like(x)
    grad_weight = torch.empty_like(weight) if part.trained else None

    def run() -> None:
        torch.mm(x, weight.T, out=y)
        torch.mm(y, weight, out=grad_x)
        if grad_weight is not None:
            torch.mm(y.T, x, out=grad_weight)

    return run


def _fp8_product(part: Product, device: torch.device) -> Action:
    products = ScaledProducts(part.rows, part.width, part.depth, device)

    def run() -> None:
        products.forward()
        products.backward(trained=part.trained)

    return run


def _attention(part: Attention, normal: _Normal) -> Action:
    def heads(count: int, size: int) -> Tensor:
        return normal(part.sequences, part.length, count, size).transpose(1, 2)

    query, key = heads(part.heads, part.key_size), heads(part.key_heads, part.key_size)
    value, upstream = heads(part.key_heads, part.value_size), heads(part.heads, part.value_size)
    inputs = [each.requires_grad_() for each in (query, key, value)]

    def run() -> None:
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        torch.autograd.grad(output, inputs, upstream)

    return run


def floor_step(
    parts: Sequence[Part],
    optimizer: torch.optim.Optimizer,
    dtype: torch.dtype,
    device: torch.device,
    in_fp8: Collection[Product] = (),
) -> Action:
    normal = partial(torch.randn, dtype=dtype, device=device)

    def action(part: Part) -> Action:
        if isinstance(part, Attention):
            return _attention(part, normal)
        return _fp8_product(part, device) if part in in_fp8 else _product(part, normal)

    # Parts of one shape share their operands.
    actions = {part: action(part) for part in dict.fromkeys(parts)}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)

    def step() -> None:
        for part in parts:
            actions[part]()
        optimizer.step()

    return step
