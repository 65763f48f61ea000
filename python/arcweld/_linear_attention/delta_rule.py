"""The gated delta rule over whole sequences, in chunks."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from arcweld._library import Args, Op, like
from arcweld._linear_attention import fused, passes
from arcweld._linear_attention.checks import check_arguments
from arcweld._linear_attention.sequences import Scan, check_bounds, count_sequences


def gdn_chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    state_layout: Literal["kv", "vk"] | None = None,
    scale: float | None = None,
    l2norm: bool = True,
) -> Scan:
    """`chunked_delta_rule` with the gates of Qwen3-Next and Qwen3.5, worked out in float32.

        log_decay = -exp(A_log) * softplus(a + dt_bias)
        beta = sigmoid(b)

    `a` and `b` are `[B, T, HV]`, and `A_log` and `dt_bias` are `[HV]`. All four are differentiable.
    """
    tensors = {"q": q, "k": k, "v": v, "a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    return _scan(_gdn_chunked, tensors, cu_seqlens, initial_state, return_state, state_layout, scale, l2norm)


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
    """The recurrence of `gated_delta_rule`, for training and prefill. Every float tensor is differentiable.

    Args:
        q: `[B, T, H, K]`. Like the other float tensors, in bfloat16, float16 or float32.
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. Value head `j` uses query and key head `j // (HV // H)`.
        log_decay: `[B, T, HV]`.
        beta: `[B, T, HV]`.
        cu_seqlens: `[N + 1]`, int32 or int64. With it B is 1, and sequence `n` is the tokens from `cu_seqlens[n]` up
            to `cu_seqlens[n + 1]`. Tokens in no sequence give 0. Bounds that fall or leave `[0, T]` raise `IndexError`
            on the CPU and under `arcweld.checked()`. Otherwise on a GPU all results are NaN, and all gradients 0.
        initial_state: One for each sequence, by default 0. It isn't changed.
        return_state: Whether to return each sequence's last state.
        state_layout: `"kv"` for states `[N, HV, K, V]`, and `"vk"` for `[N, HV, V, K]`. Required with either of those.
        scale: By default `K ** -0.5`.
        l2norm: Divides q by `sqrt(sum(q ** 2) + 1e-6)` first, and k likewise.

    Returns:
        `out` in the shape and dtype of `v`, and `state` in float32.
    """
    tensors = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    return _scan(_chunked_delta_rule, tensors, cu_seqlens, initial_state, return_state, state_layout, scale, l2norm)


def _scan(op: Op, tensors: dict[str, Tensor], *values: object) -> Scan:
    names = "cu_seqlens", "initial_state", "wants_state", "state_layout", "scale", "l2norm"
    options = dict(zip(names, values, strict=True))
    check_arguments(op.declared.name, tensors, options)
    return Scan(**op(**tensors, **options))


def run_forward(op: str, args: Args) -> None:
    if fused.is_fused(args["q"], args["k"], args["v"]):
        fused.run_forward(args)
    else:
        passes.run_forward(op, args)


def run_backward(args: Args) -> None:
    (fused if fused.is_fused(args["q"], args["k"], args["v"]) else passes).run_backward(args)


def allocate_state(args: Args) -> Tensor:
    q, v = args["q"], args["v"]
    sizes = (q.shape[3], v.shape[3]) if args["state_layout"] == "kv" else (v.shape[3], q.shape[3])
    state: Tensor = v.new_empty((count_sequences(v, args["cu_seqlens"]), v.shape[2], *sizes), dtype=torch.float32)
    return state


def _declare(name: str, *gates: str) -> Op:
    tensors = "q", "k", "v", *gates
    arguments = "".join(f"Tensor {each}, " for each in tensors)
    arguments += "Tensor? cu_seqlens, Tensor? initial_state, str? state_layout, float? scale, bool l2norm"
    wanted = ", ".join(f"bool wants_grad_{each}" for each in (*tensors, "initial_state"))
    gradients = ", ".join(f"Tensor? grad_{each}" for each in (*tensors, "initial_state"))
    upstream = "Tensor? grad_out, Tensor? grad_state"
    return Op(
        f"{name}({arguments}, bool wants_state) -> (Tensor out, Tensor? state)",
        results={"out": like("v"), "state": allocate_state},
        run=partial(run_forward, name),
        check=lambda op, args: check_bounds(op, args["q"], args["cu_seqlens"]),
        backward=Op(f"{name}_backward({arguments}, {upstream}, {wanted}) -> ({gradients})", run=run_backward),
    )


_gdn_chunked = _declare("gdn_chunked", "a", "b", "A_log", "dt_bias")
_chunked_delta_rule = _declare("chunked_delta_rule", "log_decay", "beta")
