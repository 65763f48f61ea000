"""`attention_inputs`, direct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arcweld._dense.direct.admission import Tensors, admits, are_plain, may_go_direct, parameters_of
from arcweld._dense.direct.entry import NormSettings, as_norm, differentiate_entry, enter
from arcweld._dense.direct.node import Backward, define_node
from arcweld._dense.direct.products import OPERANDS, PACKED, Differentiation, layers_of, operands_of, scales_of
from arcweld._dense.heads import NORMED, Turning, aligned_tables, fits_epilogue
from arcweld._dense.layers import Linear, Norm
from arcweld._dense.tiers import aligned
from arcweld._library import NativeFunction, is_recorded

_HEADS = ("cos", "sin", "positions", "interleaved", *(name for names in NORMED for name in names[1:]))
_forward = NativeFunction("attention_inputs", (*OPERANDS, *_HEADS, "q", "k", "v"))
_backward = NativeFunction(
    "attention_inputs_backward",
    ("grad_q", "grad_k", "grad_v", *_HEADS, "grad_projected", "grad_q_weight", "grad_k_weight"),
)
_node = define_node("direct_attention_inputs")
_NO_NORM = (None, None, False)


def direct_attention_inputs(
    by_ops: Callable[..., tuple[Tensor, ...]],
    x: Tensor,
    layers: Sequence[Linear],
    turning: Turning,
    norm: Norm | None,
    return_residual: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...] | None:
    """`by_ops` takes the other arguments."""
    head_dim, cos, sin, positions, interleaved, q_norm, k_norm = turning
    if not may_go_direct(x, dtype) or positions is not None or not fits_epilogue(head_dim, cos):
        return None
    queries, keys = q_norm or _NO_NORM, k_norm or _NO_NORM
    parameters, weights = parameters_of(layers, dtype), (queries[0], keys[0])
    if parameters is None or not admits(x, norm, parameters, weights):
        return None
    if not are_plain((cos, sin)) or cos.requires_grad or sin.requires_grad:
        return None
    entry = enter(x, norm, dtype)
    inputs = entry.x, entry.weight, *parameters, *weights, None
    records, rows = is_recorded(*inputs), x.shape[:-1]

    operands, packed = operands_of(entry.normed, layers)
    q, k, v = [entry.normed.new_empty(*rows, each.weight.shape[0] // head_dim, head_dim) for each in layers]
    q_unnormed = torch.empty_like(q) if records and q_norm else None
    k_unnormed = torch.empty_like(k) if records and k_norm else None
    _forward(*operands, *aligned_tables(cos, sin), None, interleaved, *queries, q_unnormed, *keys, k_unnormed, q, k, v)

    results: tuple[Tensor, ...] = q, k, v
    passes_on = return_residual and entry.norm is not None and x.requires_grad
    if records:
        head_norms = q_norm and q_norm[1:], k_norm and k_norm[1:]
        backward = _Backward(by_ops, dtype, entry.norm, scales_of(layers), head_dim, interleaved, head_norms, passes_on)
        *normed_from, normed = entry.kept(parameters)
        saved = *normed_from, cos, sin, *weights, q_unnormed, k_unnormed, normed, *parameters, *packed
        results = _node((backward, (*results, x) if passes_on else results, saved), *inputs)
    return (*results, x) if return_residual and not passes_on else results


@dataclass
class _Backward(Backward):
    by_ops: Callable[..., tuple[Tensor, ...]]
    dtype: torch.dtype
    norm: NormSettings
    scales: Sequence[float]
    head_dim: int
    interleaved: bool
    head_norms: tuple[NormSettings, NormSettings]
    passes_on: bool
    """Whether `x` is the node's fourth result, whose gradient the norm's backward adds to its own."""

    def takes(self, saved: Sequence[Any], upstream: Tensors) -> bool:
        x, weight, cos, sin, *others = saved
        have_arrived = upstream[1] is not None and upstream[2] is not None
        return have_arrived and super().takes((x, weight, *others), upstream) and are_plain((cos, sin))

    def differentiate(self, saved: Sequence[Any], needs: Sequence[bool], upstream: Sequence[Any]) -> Tensors:
        x, weight, cos, sin, q_weight, k_weight, q_unnormed, k_unnormed, *kept = saved
        q_settings, k_settings = (each or _NO_NORM[1:] for each in self.head_norms)
        heads = *aligned_tables(cos, sin), None, self.interleaved
        norms = q_weight, *q_settings, q_unnormed, k_weight, *k_settings, k_unnormed
        grad_q, grad_k, grad_v = upstream[:3]
        width = (grad_q.shape[-2] + grad_k.shape[-2] + grad_v.shape[-2]) * self.head_dim
        projected = grad_q.new_empty(grad_q.shape[:-2].numel(), width)
        weights = torch.empty_like(q_weight) if needs[-2] else None, torch.empty_like(k_weight) if needs[-1] else None
        _backward(aligned(grad_q), aligned(grad_k), aligned(grad_v), *heads, *norms, projected, *weights)
        layers = Differentiation(projected, self.dtype, kept, self.scales, needs[2:-2])
        passed_on = upstream[3] if self.passes_on else None
        return *differentiate_entry(layers, (x, weight, kept[0]), self.norm, needs, passed_on), *weights

    def inputs(self, saved: Sequence[Any]) -> Tensors:
        x, weight, cos, sin, q_weight, k_weight, _, _, normed, *parameters = saved[:-PACKED]
        return normed if x is None else x, weight, *parameters, q_weight, k_weight, cos, sin

    def repeat(self, *inputs: Any) -> Sequence[Tensor]:
        x, weight, *parameters, q_weight, k_weight, cos, sin = inputs
        head_norms = map(as_norm, (q_weight, k_weight), self.head_norms)
        turning = Turning(self.head_dim, cos, sin, None, self.interleaved, *head_norms)
        layers = layers_of(parameters, self.scales)
        return self.by_ops(x, layers, turning, as_norm(weight, self.norm), self.passes_on, self.dtype)
