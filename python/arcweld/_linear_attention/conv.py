"""The short causal convolution ahead of a linear-attention layer."""

from typing import Literal

import torch
from torch import Tensor

from arcweld._arguments import BOOL, require
from arcweld._library import Args, Op, like
from arcweld._linear_attention.sequences import Scan, check_bounds, count_sequences


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Scan:
    """Convolves each channel with its own last W inputs, in float32. Every float tensor is differentiable.

        out[t] = activation(bias + sum(weight[:, w] * x[t - (W - 1) + w] for w in range(W)))

    Args:
        x: `[B, T, C]`. Like the other float tensors, in bfloat16, float16 or float32.
        weight: `[C, W]`, with W from 2 to 4.
        bias: `[C]`.
        activation: `"silu"` or None.
        cu_seqlens: As for `chunked_delta_rule`.
        initial_state: `[N, W - 1, C]`: the inputs before each sequence's first, by default 0. It isn't changed.
        return_state: Whether to return each sequence's last W - 1 inputs.

    Returns:
        `out` in the shape and dtype of `x`, and `state` in float32.
    """
    require("causal_conv1d", BOOL, return_state=return_state)
    inputs = {"x": x, "weight": weight, "bias": bias, "cu_seqlens": cu_seqlens, "initial_state": initial_state}
    return Scan(**_forward(**inputs, activation=activation, wants_state=return_state))


def _allocate_state(args: Args) -> Tensor:
    x: Tensor = args["x"]
    history = max(args["weight"].shape[-1] - 1, 0) if args["weight"].ndim else 0
    return x.new_empty((count_sequences(x, args["cu_seqlens"]), history, *x.shape[-1:]), dtype=torch.float32)


_CONV = "Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, Tensor? initial_state, str? activation"
_backward = Op(
    f"causal_conv1d_backward({_CONV}, Tensor grad_out, Tensor? grad_state, bool wants_grad_x, bool wants_grad_weight,"
    " bool wants_grad_bias, bool wants_grad_initial_state)"
    " -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_initial_state)"
)


def _differentiate(args: Args) -> Args:
    if args["grad_out"] is None:
        args = args | {"grad_out": args["x"].new_zeros(()).expand(args["x"].shape)}
    return _backward.by_name(args)


_forward = Op(
    f"causal_conv1d({_CONV}, bool wants_state) -> (Tensor out, Tensor? state)",
    results={"out": like("x"), "state": _allocate_state},
    check=lambda op, args: check_bounds(op, args["x"], args["cu_seqlens"]),
    backward=_backward,
    differentiate=_differentiate,
)
