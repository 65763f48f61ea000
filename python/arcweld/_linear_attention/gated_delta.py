"""The gated delta rule's recurrent step."""

from typing import Literal

from torch import Tensor

from arcweld._arguments import TENSOR, require
from arcweld._library import Args, call_native, define_writing_op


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
    state_layout: Literal["kv", "vk"],
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    pad_slot: int = -1,
    update_state: bool = True,
    step_states: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`gated_delta_rule` with the gates of Qwen3-Next and Qwen3.5 worked out in the same launch.

        log_decay = -exp(A_log) * softplus(a + dt_bias, softplus_beta, softplus_threshold)
        beta = sigmoid(b)

    `a` and `b` are `[B, T, HV]`, and `A_log` and `dt_bias` are `[HV]`, each in bfloat16, float16 or float32. All else
    is as in `gated_delta_rule`.
    """
    if out is None:
        out = _new_output("gdn_decode", v)
    # With more keywords than these, Python would build a dict for the call.
    _gdn_decode(
        q, k, v, a, b, A_log, dt_bias, state, softplus_beta=softplus_beta, softplus_threshold=softplus_threshold,
        state_layout=state_layout, slots=slots, cu_seqlens=cu_seqlens, scale=scale, l2norm=l2norm, pad_slot=pad_slot,
        update_state=update_state, step_states=step_states, out=out,
    )  # fmt: skip
    return out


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
    """Advances each sequence's state, in place, by its tokens. For each token and value head, in float32:

        S = S * exp(log_decay)
        S = S + outer(k, beta * (v - S.T @ k))
        out = scale * S.T @ q

    T tokens in one call give the bits of T calls. There is no gradient.

    Args:
        q: `[B, T, H, K]`, with K at most 256. Like the next four, in bfloat16, float16 or float32.
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`, with V at most 1024. Value head `j` uses query and key head `j // (HV // H)`.
        log_decay: `[B, T, HV]`.
        beta: `[B, T, HV]`.
        state: The pool: float32, or bfloat16 or float16 and then rounded after each token.
        state_layout: `"kv"` for a pool `[slots, HV, K, V]`, and `"vk"` for `[slots, HV, V, K]`.
        slots: `[N]`, int32 or int64: each sequence's slot, by default its number. One past the pool's end, or one that
            two live sequences share, raises `IndexError` on the CPU and under `arcweld.checked()`. Otherwise on a GPU
            the first gives NaN and touches no state, and the second leaves that slot undefined.
        cu_seqlens: `[N + 1]`, int32 or int64. With it B is 1, and sequence `n` is the tokens from `cu_seqlens[n]` up
            to `cu_seqlens[n + 1]`. Tokens in no sequence give 0. Bad bounds are treated like a bad slot.
        scale: By default `K ** -0.5`.
        l2norm: Divides q by `sqrt(sum(q ** 2) + 1e-6)` first, and k likewise.
        pad_slot: A sequence with this slot, or a negative one, gives 0 and touches no state.
        update_state: False leaves the pool as it is.
        step_states: `[N, steps, HV, ...]`, in the pool's dtype and layout. It receives the state after each of a
            sequence's first `steps` tokens. Its other entries are left as they are.
        out: Where to write the result.

    Returns:
        `[B, T, HV, V]`, in v's dtype.
    """
    if out is None:
        out = _new_output("gated_delta_rule", v)
    _gated_delta_rule(
        q, k, v, log_decay, beta, state, state_layout=state_layout, slots=slots, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=l2norm, pad_slot=pad_slot, update_state=update_state, step_states=step_states, out=out,
    )  # fmt: skip
    return out


def _new_output(op: str, v: Tensor) -> Tensor:
    require(op, TENSOR, v=v)
    return v.new_empty(v.shape)


def _check_slots(op: str, args: Args) -> None:
    q, state = args["q"], args["state"]
    indices = {name: None if args[name] is None else args[name].cpu() for name in ("slots", "cu_seqlens")}
    if q.ndim == state.ndim == 4:  # The op itself refuses other ranks.
        sizes = {"batch": q.shape[0], "tokens": q.shape[1], "pool_size": len(state), "pad_slot": args["pad_slot"]}
        call_native("check_slots", indices | sizes | {"op": op})


_QKV = "Tensor q, Tensor k, Tensor v"
_OPTIONS = (
    "str state_layout, Tensor? slots, Tensor? cu_seqlens, float? scale, bool l2norm, int pad_slot, bool update_state, "
    "Tensor(b!)? step_states, Tensor(c!) out"
)
_gdn_decode = define_writing_op(
    f"gdn_decode({_QKV}, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias, Tensor(a!) state, float softplus_beta,"
    f" float softplus_threshold, {_OPTIONS}) -> ()",
    check=_check_slots,
)
_gated_delta_rule = define_writing_op(
    f"gated_delta_rule({_QKV}, Tensor log_decay, Tensor beta, Tensor(a!) state, {_OPTIONS}) -> ()", check=_check_slots
)
