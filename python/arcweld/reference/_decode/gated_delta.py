"""The gated delta rule."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional


def gdn_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    *,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    **options: Any,
) -> Tensor:
    """`arcweld.gdn_decode`. The other options are those of `gated_delta_rule`."""
    a, b, A_log, dt_bias = _widen(state, a, b, A_log, dt_bias)
    log_decay = -A_log.exp() * functional.softplus(a + dt_bias, softplus_beta, softplus_threshold)
    return gated_delta_rule(q, k, v, log_decay, b.sigmoid(), state, **options)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_layout: Literal["kv", "vk"],
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    pad_slot: int = -1,
    update_state: bool = True,
    step_states: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`arcweld.gated_delta_rule`, a token at a time. It computes in float32, or in float64 for a float64 state."""
    batch, length, key_heads, key_size = q.shape
    output = v.new_zeros(batch * length, *v.shape[2:])
    shape = v.shape
    q, k, v, log_decay, beta = (x.flatten(0, 1) for x in _widen(state, q, k, v, log_decay, beta))
    if l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[1] // key_heads, dim=1) for x in (q, k))

    bounds = torch.arange(batch + 1, device=q.device) * length if cu_seqlens is None else cu_seqlens.long()
    lengths = bounds.diff()
    slots = torch.arange(len(lengths), device=q.device) if slots is None else slots.long()
    lengths = lengths.masked_fill((slots < 0) | (slots == pad_slot), 0)
    key_axis = {"kv": -2, "vk": -1}[state_layout]
    pool = (state if update_state else state.clone()).movedim(key_axis, -2)

    for step in range(max(lengths.tolist(), default=0)):
        (live,) = (lengths > step).nonzero(as_tuple=True)
        token = bounds[live] + step
        S = pool[slots[live]].to(q.dtype) * log_decay[token, :, None, None].exp()
        error = v[token] - (S * k[token, :, :, None]).sum(-2)
        S = S + k[token, :, :, None] * (beta[token, :, None] * error)[:, :, None, :]
        output[token] = (S * q[token, :, :, None]).sum(-2).to(output.dtype)
        pool[slots[live]] = S.to(state.dtype)
        if step_states is not None and step < step_states.shape[1]:
            step_states.movedim(key_axis, -2)[live, step] = S.to(state.dtype)
    return output.view(shape) if out is None else out.copy_(output.view(shape))


def _widen(state: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(state.dtype, torch.float32)) for tensor in tensors]
