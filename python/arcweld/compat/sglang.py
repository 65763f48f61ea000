"""SGLang's decode kernels, with SGLang's signatures."""

from typing import Literal

from torch import Tensor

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
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_layout: Literal["kv", "vk"],
) -> Tensor:
    """`arcweld.gdn_decode`. The pool may be flat, and `a` and `b` may be `[tokens, HV]`.

    `state_layout` has no default: current SGLang stores `"vk"`, and its releases of early 2026 stored `"kv"`.
    """
    a, b = (gate.unflatten(0, v.shape[:2]) if gate.ndim == 2 else gate for gate in (a, b))
    pool = initial_state_source
    if pool.ndim != 4:
        sizes = (k.shape[-1], v.shape[-1])
        pool = pool.view(-1, v.shape[-2], *(sizes if state_layout == "kv" else sizes[::-1]))
    return arcweld.gdn_decode(
        *(q, k, v, a, b, A_log, dt_bias, pool),
        state_layout=state_layout,
        slots=initial_state_indices,
        cu_seqlens=cu_seqlens,
        scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
        softplus_beta=softplus_beta,
        softplus_threshold=softplus_threshold,
    )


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
) -> Tensor:
    """`arcweld.gdn_decode` on a `"kv"` pool, for one token a sequence: as `[N, 1, ...]`, or packed as `[1, N, ...]`."""
    shape = v.shape
    tokens = shape[0] * shape[1]
    leading = (tokens, 1) if cu_seqlens is None else (1, tokens)
    q, k, v = (x.reshape(*leading, *x.shape[2:]) for x in (q, k, v))
    a, b = (gate.reshape(*leading, gate.shape[-1]) for gate in (a, b))
    output = fused_sigmoid_gating_delta_rule_update(
        *(A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b),
        *(initial_state_source, initial_state_indices, scale, use_qk_l2norm_in_kernel, cu_seqlens),
        state_layout="kv",
    )
    return output.view(shape)


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None
) -> Tensor:
    """`arcweld.block_topk` under SGLang's signature."""
    return arcweld.block_topk(score, seq_lens, block_size, topk, out=out)


def minimax_decode_topk_page_table(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """`arcweld.block_topk_pages` under SGLang's signature."""
    return arcweld.block_topk_pages(score, seq_lens, req_to_token, slot_ids, block_size, topk, page_size)
