"""The dense layers, with every intermediate result stored."""

from torch import Tensor
from torch.nn import functional

from arcweld._dense.layers import Linear, Lora, Norm
from arcweld._dense.precisions import check_precision
from arcweld._layer.activation import Swiglu
from arcweld.reference._fp8 import fp8_linear
from arcweld.reference._layer.norm import rms_norm
from arcweld.reference._layer.pointwise import gated_activation
from arcweld.reference._layer.rotary import rotary


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """`arcweld.linear`."""
    check_precision("linear", precision, weight=Linear(weight))
    out = (functional.linear if precision is None else fp8_linear)(x, weight, bias)
    if lora is not None:
        low_rank = functional.linear(x, lora.a.to(out.dtype))
        out = out + lora.scale * functional.linear(low_rank, lora.b.to(out.dtype))
    return out if residual is None else residual + out


def mlp(
    x: Tensor,
    gate: Tensor | Linear,
    up: Tensor | Linear | None,
    down: Tensor | Linear,
    *,
    kind: str | Swiglu = "silu",
    norm: Norm | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """`arcweld.mlp`."""
    normed = _normalize(x, norm)
    activated = gated_activation(
        _project(normed, gate, precision), None if up is None else _project(normed, up, precision), kind
    )
    return _project(activated, down, precision, residual)


def attention_inputs(
    x: Tensor,
    q: Tensor | Linear,
    k: Tensor | Linear,
    v: Tensor | Linear,
    cos: Tensor,
    sin: Tensor,
    *,
    head_dim: int,
    norm: Norm | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    return_residual: bool = False,
    precision: str | None = None,
) -> tuple[Tensor, ...]:
    """`arcweld.attention_inputs`."""
    normed = _normalize(x, norm)
    queries, keys, values = (_project(normed, layer, precision).unflatten(-1, (-1, head_dim)) for layer in (q, k, v))
    queries, keys = (
        rotary(_normalize(heads, head_norm), cos, sin, positions=positions, interleaved=interleaved)
        for heads, head_norm in ((queries, q_norm), (keys, k_norm))
    )
    return (queries, keys, values, x) if return_residual else (queries, keys, values)


def _project(x: Tensor, layer: Tensor | Linear, precision: str | None, residual: Tensor | None = None) -> Tensor:
    weight, bias, lora = layer if isinstance(layer, Linear) else Linear(layer)
    return linear(x, weight, bias, lora=lora, residual=residual, precision=precision)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered)
