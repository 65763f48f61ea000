"""The delta rule and its convolution, a sequence at a time. They compute in float32, or in float64 for such inputs."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from arcweld._linear_attention.sequences import Scan, count_sequences


def gdn_chunked(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, **options: Any
) -> Scan:
    """`arcweld.gdn_chunked`. The options are those of `chunked_delta_rule`."""
    a, b, A_log, dt_bias = _widen(v, a, b, A_log, dt_bias)
    return chunked_delta_rule(q, k, v, -A_log.exp() * functional.softplus(a + dt_bias), b.sigmoid(), **options)


def chunked_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    state_layout: Literal["kv", "vk"] | None = None,
    scale: float | None = None,
    l2norm: bool = True,
) -> Scan:
    """`arcweld.chunked_delta_rule`, a token at a time."""
    dtype, (heads, key_size), (value_heads, value_size) = v.dtype, q.shape[2:], v.shape[2:]
    q, k, v, log_decay, beta = _widen(v, q, k, v, log_decay, beta)
    if l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(value_heads // heads, dim=2)[..., None] for x in (q, k))
    tokens = q, k, v[..., None, :], log_decay.exp()[..., None, None], beta[..., None, None]

    def run(S: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
        # The output of no tokens. It keeps every input in the graph of an empty sequence.
        outs = [sum((x[:, :0].sum() for x in tokens), (S[:, None] * tokens[0][:, :0]).sum(-2))]
        for query, key, value, decay, rate in zip(*(x.unbind(1) for x in tokens), strict=True):
            S = S * decay
            S = S + key * (rate * (value - (S * key).sum(-2, keepdim=True)))
            outs.append((S * query).sum(-2)[:, None])
        return torch.cat(outs, 1), S

    key_axis = -1 if state_layout == "vk" else -2
    if initial_state is None:
        start = v.new_zeros(count_sequences(v, cu_seqlens), value_heads, key_size, value_size)
    else:
        start = initial_state.to(v.dtype).movedim(key_axis, -2)
    out, state = _each_sequence(run, cu_seqlens, start, *tokens)
    return Scan(out=out.to(dtype), state=state.movedim(-2, key_axis) if return_state else None)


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
    """`arcweld.causal_conv1d`."""
    dtype, (channels, width) = x.dtype, weight.shape
    x, weight = _widen(x, x, weight)

    def run(history: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        length, inputs = inputs.shape[1], torch.cat([history, inputs], 1)
        out = sum(
            (weight[:, w] * inputs[:, w : w + length] for w in range(1, width)), weight[:, 0] * inputs[:, :length]
        )
        out = out if bias is None else out + bias.to(x.dtype)
        return out if activation is None else functional.silu(out), inputs[:, length:]

    if initial_state is None:
        initial_state = x.new_zeros(count_sequences(x, cu_seqlens), width - 1, channels)
    out, state = _each_sequence(run, cu_seqlens, initial_state.to(x.dtype), x)
    return Scan(out=out.to(dtype), state=state if return_state else None)


def _each_sequence(
    run: Callable[..., tuple[Tensor, Tensor]], cu_seqlens: Tensor | None, start: Tensor, *tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """`run(states, *tokens)` gives the outputs and the last states of a batch."""
    if cu_seqlens is None:
        return run(start, *tokens)
    bounds = cu_seqlens.tolist()
    spans = enumerate(pairwise(bounds))
    outs, states = zip(*(run(start[n, None], *(x[:, a:b] for x in tokens)) for n, (a, b) in spans), strict=True)
    out = torch.cat(outs, 1).movedim(1, -1)
    return functional.pad(out, (bounds[0], tokens[0].shape[1] - bounds[-1])).movedim(-1, 1), torch.cat(states)


def _widen(like: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(like.dtype, torch.float32)) for tensor in tensors]
