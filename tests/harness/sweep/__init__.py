"""A random call of each public op, from a seed. It is drawn on the CPU, so a seed is the same call on every machine."""

from dataclasses import replace

import torch

from harness.layouts import broadcast, random_layout
from harness.sweep import decode, dense, distill, head, layer, linear_attention, loss, moe
from harness.sweep.dice import Dice

_FAMILIES = head, distill, loss, layer, dense, moe, linear_attention, decode
DRAWS = {name: draw for family in _FAMILIES for name, draw in family.DRAWS.items()}
"""By public name, a function from `Dice` to a `Case` of contiguous tensors."""


def _lay_out(dice, case, name, tensor):
    if dice.one_in(2):
        return tensor
    if name in case.matrix_stacks:
        return broadcast(0)(tensor) if dice.one_in(8) else random_layout(tensor, dice, unit_strides=(1, 2))
    tensor = random_layout(tensor, dice)
    if tensor.ndim and tensor.numel() and name not in case.call.written + case.never_broadcast and dice.one_in(6):
        return broadcast(dice.randrange(tensor.ndim))(tensor)
    return tensor


def draw_case(op, seed):
    """Adds what every op has: the gradients that are wanted, the indices' dtype, and the layouts."""
    dice = Dice(f"{op} {seed}")
    case = DRAWS[op](dice)
    call = case.call
    if dice.one_in(3):
        call = replace(call, differentiable=tuple(name for name in call.differentiable if dice.one_in(2)))
    if dice.one_in(2):
        call = call.with_tensors(**{name: t.int() for name, t in call.tensors.items() if t.dtype == torch.int64})
    if not dice.one_in(3):
        call = call.with_inputs(**{name: _lay_out(dice, case, name, t) for name, t in call.inputs().items()})
    return replace(case, call=call)
