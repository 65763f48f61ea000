"""A block's work ahead of attention: the projections, the heads' norms and the rotation."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from arcweld._arguments import BOOL, INTEGER, needs_gradient, require
from arcweld._dense.backward import declare_backward
from arcweld._dense.direct import direct_attention_inputs
from arcweld._dense.heads import HEADS_SCHEMA, NORMED, Heads, Turning
from arcweld._dense.layers import Checks, Linear, Norm
from arcweld._dense.precisions import PRECISIONS, Precision, check_precision
from arcweld._dense.slots import PACKED_SCHEMA, layers_schema, parameter_names
from arcweld._layer.rotary import check_positions
from arcweld._library import Allocator, Args, Op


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
    """Queries, keys and values of `norm(x)`, each `[B, S, heads, head_dim]`. Dtypes are as in `linear`.

    Args:
        x: `[B, S, K]`, or `[S, K]` for results without B.
        q: A weight `[heads * head_dim, K]`, or a `Linear`. So are `k` and `v`, each with its own number of heads.
        cos: With `sin`, `positions` and `interleaved`, as for `rotary`, which turns the queries and the keys.
        norm: An RMS norm over K.
        q_norm: An RMS norm over each head, ahead of the rotation. So is `k_norm`.
        return_residual: Also returns `x`, for the block's residual sum. The norm's backward then adds up the two
            gradients of `x`, which saves autograd a pass.
        precision: As for `linear`.
    """
    op = "attention_inputs"
    check = Checks(op, x)
    require(op, INTEGER, head_dim=head_dim)
    require(op, BOOL, interleaved=interleaved, return_residual=return_residual)
    if x.ndim not in (2, 3):
        raise ValueError(f"{op}: x must have shape [B, S, K] or [S, K], but has shape {list(x.shape)}")
    if head_dim <= 0:
        raise ValueError(f"{op}: head_dim must be positive, but is {head_dim}")
    layers = [_check_layer(check, name, layer, head_dim) for name, layer in (("q", q), ("k", k), ("v", v))]
    _check_angles(check, cos, sin, positions, head_dim)
    check.norm("norm", norm, x.shape[-1])
    check.norm("q_norm", q_norm, head_dim)
    check.norm("k_norm", k_norm, head_dim)
    if precision is not None:
        check_precision(op, precision, q=layers[0], k=layers[1], v=layers[2])
    turning = Turning(head_dim, cos, sin, positions, interleaved, q_norm, k_norm)
    call = x, layers, turning, norm, return_residual, check.dtype
    results = direct_attention_inputs(_by_ops, *call) if precision is None else None
    return _by_ops(*call, precision) if results is None else results


def _by_ops(
    x: Tensor,
    layers: Sequence[Linear],
    turning: Turning,
    norm: Norm | None,
    return_residual: bool,
    dtype: torch.dtype,
    precision: str | None = None,
) -> tuple[Tensor, ...]:
    head_dim, cos, sin, positions, interleaved, q_norm, k_norm = turning
    args, residual = PRECISIONS[precision].enter(x, norm, dtype, layers, passes_on=return_residual)
    args |= {"head_dim": head_dim, "cos": cos, "sin": sin, "positions": positions, "interleaved": interleaved}
    for names, each in zip(NORMED, (q_norm, k_norm), strict=True):
        args[names.weight], args[names.eps], args[names.zero_centered] = (None, None, False) if each is None else each
    is_recorded = needs_gradient(*[args[name] for name in _INPUTS])
    args["wants_q_unnormed"] = is_recorded and q_norm is not None
    args["wants_k_unnormed"] = is_recorded and k_norm is not None
    results = _forward[precision].by_name(args)
    heads = results["q"], results["k"], results["v"]
    return (*heads, residual) if return_residual else heads


def _check_layer(check: Checks, name: str, layer: Tensor | Linear, head_dim: int) -> Linear:
    layer = check.layer(name, layer, check.x.shape[-1])
    if layer.weight.shape[0] % head_dim:
        raise ValueError(
            f"{check.op}: {name}.weight must have whole heads of head_dim = {head_dim} rows, "
            f"but has shape {list(layer.weight.shape)}"
        )
    return layer


def _check_angles(check: Checks, cos: Tensor, sin: Tensor, positions: Tensor | None, head_dim: int) -> None:
    check.tensor("cos", cos)
    check.tensor("sin", sin, (cos.dtype,))
    check.shape("sin", sin, "of cos", *cos.shape)
    if positions is None:
        name, tokens, form = "cos", cos.shape[:-1], "[S, R/2] or [B, S, R/2]"
    else:
        check.tensor("positions", positions, (torch.int32, torch.int64))
        if cos.ndim != 2:
            raise check.wrong_shape("cos", cos, "[P, R/2]", None, None)
        name, tokens, form = "positions", positions.shape, "[S] or [B, S]"
    batch, length = (1, *check.x.shape[:-1])[-2:]
    if not (len(tokens) in (1, 2) and tokens[-1] == length and (len(tokens) == 1 or tokens[0] in (1, batch))):
        shape = list(cos.shape if positions is None else tokens)
        raise ValueError(
            f"{check.op}: {name} must have shape {form} with B = {batch} and S = {length} as in x, "
            f"but has shape {shape}"
        )
    if cos.shape[-1] > head_dim // 2:
        raise ValueError(
            f"{check.op}: cos must have one column for each pair, so at most {head_dim // 2} "
            f"for head_dim = {head_dim}, but has shape {list(cos.shape)}"
        )


def _allocate_heads(weight: str) -> Allocator:
    def allocate(args: Args) -> Tensor:
        x: Tensor = args["x"]
        return x.new_empty(*x.shape[:-1], args[weight].shape[0] // args["head_dim"], args["head_dim"])

    return allocate


def _allocate_grad_x(args: Args) -> Tensor:
    grad_q: Tensor = args["grad_q"]
    return grad_q.new_empty(*grad_q.shape[:-2], args["weight0"].shape[1])


def _differentiate(backward: Op, args: Args) -> Args:
    """A result that nobody used has a gradient of zero."""
    arrived = next(args[name] for name in _UPSTREAM if args[name] is not None)
    for index, name in enumerate(_UPSTREAM):
        if args[name] is None:
            heads = args[f"weight{index}"].shape[0] // args["head_dim"]
            args[name] = arrived.new_zeros((*arrived.shape[:-2], heads, args["head_dim"]))
    return backward.by_name(args)


_UPSTREAM = ("grad_q", "grad_k", "grad_v")
_INPUTS = ("x", *parameter_names(3), "q_weight", "k_weight")
_UNNORMED = "Tensor? q_unnormed, Tensor? k_unnormed"


def _declare(precision: Precision) -> Op:
    name = f"attention_inputs{precision.suffix}"
    arguments = f"Tensor grad_q, Tensor grad_k, Tensor grad_v{precision.schema}, {HEADS_SCHEMA}, {_UNNORMED}"
    backward = declare_backward(
        name,
        3,
        arguments,
        "q_weight",
        "k_weight",
        grad_x=_allocate_grad_x,
        run=lambda args: precision.differentiate(Heads(args).backward(), args),
    )
    results = "q", "k", "v", "q_unnormed", "k_unnormed"
    return Op(
        f"{name}(Tensor x{precision.schema}, {layers_schema(3)}, {PACKED_SCHEMA}, {HEADS_SCHEMA},"
        f" bool wants_q_unnormed, bool wants_k_unnormed) -> (Tensor q, Tensor k, Tensor v, {_UNNORMED})",
        results={each: _allocate_heads(f"weight{'qkv'.index(each[0])}") for each in results},
        run=lambda args: Heads(args).forward(precision.product.of(args["x"], args)),
        check=lambda _, args: check_positions("attention_inputs", args),
        backward=backward,
        keep=precision.keep,
        differentiate=partial(_differentiate, backward),
    )


_forward = {name: _declare(each) for name, each in PRECISIONS.items()}
