"""The experts' products, one expert at a time."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from arcweld._moe.plan import MoePlan
from arcweld.reference._layer.pointwise import gated_activation
from arcweld.reference._moe.routing import moe_combine, moe_dispatch, moe_plan


def grouped_linear(x: Tensor, weight: Tensor, plan: MoePlan, bias: Tensor | None = None) -> Tensor:
    pieces, done = [], 0
    biases = [None] * len(weight) if bias is None else bias.to(x.dtype).unbind()
    for begin, end, matrix, row in zip(plan.begins.tolist(), plan.ends.tolist(), weight.unbind(), biases, strict=True):
        product = linear(x[begin:end], matrix, row)
        pieces += [product.new_zeros(begin - done, len(matrix)), product]
        done = end
    return torch.cat([*pieces, pieces[0].new_zeros(plan.num_rows - done, weight.shape[1])])


def moe_mlp(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, kind: str = "silu"
) -> Tensor:
    plan = moe_plan(expert_ids, len(gate_up))
    activated = gated_activation(grouped_linear(moe_dispatch(x, plan), gate_up, plan), kind=kind)
    return moe_combine(grouped_linear(activated, down, plan), weights, plan)
