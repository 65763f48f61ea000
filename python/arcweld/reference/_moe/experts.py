"""The experts' products, one expert at a time."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from arcweld._layer.activation import Swiglu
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
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    kind: str | Swiglu = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    plan = moe_plan(expert_ids, len(gate_up))
    projected = grouped_linear(moe_dispatch(x, plan), gate_up, plan, gate_up_bias)
    activated = gated_activation(projected, kind=kind, interleaved=interleaved)
    return moe_combine(grouped_linear(activated, down, plan, down_bias), weights, plan)
