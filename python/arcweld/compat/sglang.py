"""SGLang's decode kernels, with the signatures of SGLang 1.0.1."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import arcweld

__all__ = [
    "cutedsl_fused_sigmoid_gating_delta_rule_update",
    "fused_sigmoid_gating_delta_rule_update",
    "minimax_decode_topk",
    "minimax_decode_topk_page_table",
]


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
    *,
    state_layout: Literal["kv", "vk"],
) -> Tensor:
    """`arcweld.gdn_decode`. The pool may be flat or None, and `a` and `b` may be `[tokens, HV]`.

    `state_layout` has no default: current SGLang stores `"vk"`, and its releases of early 2026 stored `"kv"`.

    An option that Arcweld lacks raises `ValueError` when it is on. The arguments that only such an option reads are
    ignored, as in SGLang, and so is `cache_steps`, which changes no result there.
    """
    lacking = {
        "is_kda": is_kda,
        "lower_bound": lower_bound is not None,
        "retrieve_parent_token": retrieve_parent_token is not None,
        "cache_ring": cache_ring,
        "match_cutedsl_decode": match_cutedsl_decode,
        "round_beta_to_input_dtype": round_beta_to_input_dtype,
        "u_states_buffer": u_states_buffer is not None,
    }
    if any(lacking.values()):
        names = " or ".join(name for name, is_on in lacking.items() if is_on)
        raise ValueError(f"fused_sigmoid_gating_delta_rule_update: Arcweld has no {names}, which must be off")

    shape = v.shape
    if cu_seqlens is not None and shape[0] != 1:  # The bounds count through all the rows.
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    if q.dtype != v.dtype:  # SGLang's output has q's dtype, and ours v's.
        v = v.float()
    count = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    state_shape = (shape[2], k.shape[3], shape[3]) if state_layout == "kv" else (shape[2], shape[3], k.shape[3])
    if initial_state_source is None:
        pool, slots = v.new_zeros(count, *state_shape, dtype=torch.float32), None
    else:
        pool = initial_state_source if initial_state_source.ndim == 4 else initial_state_source.view(-1, *state_shape)
        slots = initial_state_indices
        if slots is not None and len(slots) > count:
            slots = slots[:count]

    decode = partial(
        arcweld.gdn_decode,
        *(q, k, v, _as_gate(a, v), _as_gate(b, v), A_log.flatten(), dt_bias.flatten(), pool),
        state_layout=state_layout,
        slots=slots,
        cu_seqlens=cu_seqlens,
        scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
        softplus_beta=softplus_beta,
        softplus_threshold=softplus_threshold,
        update_state=not disable_state_update,
    )
    if intermediate_states_buffer is None:
        output = decode()
    else:
        buffer = intermediate_states_buffer
        if buffer.ndim != 5:
            buffer = buffer.view(len(buffer), -1, *state_shape)
        rows = _rows_to_write(intermediate_state_indices, count, slots, cu_seqlens)
        with _borrow_rows(buffer[:, : v.shape[1]], rows) as step_states:
            output = decode(step_states=step_states)
    return output if output.shape == shape and output.dtype == q.dtype else output.view(shape).to(q.dtype)


def cutedsl_fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    *,
    state_layout: Literal["kv", "vk"],
) -> Tensor:
    """`arcweld.gdn_decode` for one token a sequence: as `[N, 1, ...]`, or packed as `[1, N, ...]`.

    `state_layout` is as in `fused_sigmoid_gating_delta_rule_update`. As in SGLang, `cu_seqlens` isn't read.
    """
    count, shape = len(initial_state_indices), v.shape
    if q.shape[:2] not in ((count, 1), (1, count)):
        raise ValueError(
            f"cutedsl_fused_sigmoid_gating_delta_rule_update: q must have one token for each of the {count} sequences, "
            f"as [N, 1, H, K] or [1, N, H, K], but has shape {list(q.shape)}"
        )
    if q.shape[0] != count:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    output = fused_sigmoid_gating_delta_rule_update(
        *(A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b),
        *(initial_state_source, initial_state_indices, scale, use_qk_l2norm_in_kernel),
        state_layout=state_layout,
    )
    return output.view(shape)


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None, early_release: bool = False
) -> Tensor:
    """`arcweld.block_topk` under SGLang's signature. `early_release` is a hint there that changes no result."""
    return arcweld.block_topk(score, seq_lens, block_size, topk, out=out)


def minimax_decode_topk_page_table(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """`arcweld.block_topk_pages` under SGLang's signature."""
    return arcweld.block_topk_pages(score, seq_lens, req_to_token, slot_ids, block_size, topk, page_size)


def _as_gate(gate: Tensor, v: Tensor) -> Tensor:
    """As `[B, T, HV]`. One of other sizes is left for the op to refuse."""
    shape = v.shape[:3]
    fits = gate.shape[-1] == shape[-1] and gate.numel() == shape.numel()
    return gate.reshape(shape) if fits and gate.shape != shape else gate


def _rows_to_write(indices: Tensor | None, count: int, slots: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """Each sequence's row of the buffer, or -1 for padding, which may name the row of a live sequence."""
    if indices is None or len(indices) < count:
        raise ValueError(
            "fused_sigmoid_gating_delta_rule_update: with intermediate_states_buffer, intermediate_state_indices must "
            f"have a row for each of the {count} sequences, but has {0 if indices is None else len(indices)}"
        )
    rows = indices[:count]
    if slots is not None:
        rows = rows.masked_fill(slots < 0, -1)
    return rows if cu_seqlens is None else rows.masked_fill(cu_seqlens.diff() == 0, -1)


@contextmanager
def _borrow_rows(buffer: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """A copy of `buffer[rows]`, which is then written back, except where a row is negative. It doesn't synchronise.

    Negative rows all go to row 0, which is then written again: from its own sequence, or else from a spare copy.
    """
    rows = functional.pad(rows, (0, 1))
    places = rows.clamp(min=0)
    copy = buffer[places]
    yield copy[:-1]
    buffer[places] = copy
    buffer[:1] = copy[(rows == 0).int().argmax(dim=0, keepdim=True)]
