"""A random call of each public op, from a seed. It is drawn on the CPU, so a seed is the same call on every machine."""

from dataclasses import replace

import torch

from harness.layouts import broadcast, random_layout
from harness.sweep import decode, head, layer, loss, moe
from harness.sweep.dice import Dice

DRAWS = head.DRAWS | loss.DRAWS | layer.DRAWS | moe.DRAWS | decode.DRAWS
"""By public name, a function from `Dice` to a call of contiguous tensors and its judge."""

# The documented limits on layouts.
_DISTINCT_INDICES = ("slots", "cu_seqlens", "counts")
_EXPERT_WEIGHTS = ("weight", "gate_up", "down")


def _lay_out(dice, call, name, tensor):
    if dice.one_in(2):
        return tensor
    if name in _EXPERT_WEIGHTS and tensor.ndim == 3:
        return broadcast(0)(tensor) if dice.one_in(8) else random_layout(tensor, dice, unit_strides=(1, 2))
    tensor = random_layout(tensor, dice)
    if tensor.ndim and tensor.numel() and name not in call.written + _DISTINCT_INDICES and dice.one_in(6):
        return broadcast(dice.randrange(tensor.ndim))(tensor)
    return tensor


def draw_case(op, seed):
    """The call, with some of its gradients and in random layouts, and its judge."""
    dice = Dice(f"{op} {seed}")
    call, judge = DRAWS[op](dice)
    if dice.one_in(3):
        call = replace(call, differentiable=tuple(name for name in call.differentiable if dice.one_in(2)))
    if dice.one_in(2):
        call = call.with_tensors(**{name: t.int() for name, t in call.tensors.items() if t.dtype == torch.int64})
    if not dice.one_in(3):
        call = call.with_inputs(**{name: _lay_out(dice, call, name, t) for name, t in call.inputs().items()})
    return call, judge


def describe(call):
    tensors = (
        f"{name}: {tensor.dtype} {list(tensor.shape)}, strides {list(tensor.stride())} from {tensor.storage_offset()}"
        for name, tensor in call.inputs().items()
    )
    return "\n".join([*tensors, f"options: {call.options}", f"gradients: {call.differentiable}"])
