"""`gdn_chunked` on the tensor that q, k and v are slices of. Its gradient needs no concatenation."""

from torch import Tensor

from arcweld._library import Args, Op
from arcweld._linear_attention.checks import check_arguments
from arcweld._linear_attention.delta_rule import allocate_state, run_backward, run_forward
from arcweld._linear_attention.sequences import Scan, check_bounds

_NAME = "gdn_chunked"
_GATES = "a", "b", "A_log", "dt_bias"
_FIXED: Args = {"state_layout": "kv", "scale": None}


def gdn_chunked_merged(
    qkv: Tensor,
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    *,
    key_heads: int,
    key_size: int,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    return_state: bool,
    l2norm: bool,
) -> Scan:
    """`qkv` is `[B, T, 2 * H * K + HV * V]`, `gates` are `a`, `b`, `A_log` and `dt_bias`, and states are "kv"."""
    named = dict(zip(_GATES, gates, strict=True))
    args = {"qkv": qkv, **named, "key_heads": key_heads, "key_size": key_size, "cu_seqlens": cu_seqlens}
    args |= {"initial_state": initial_state, "l2norm": l2norm, "wants_state": return_state}
    check_arguments(_NAME, _heads(qkv.detach(), args) | named, args | _FIXED)
    return Scan(**_forward(**args))


def _heads(qkv: Tensor, args: Args, prefix: str = "") -> dict[str, Tensor]:
    keys = args["key_heads"] * args["key_size"]
    parts = qkv[..., :keys], qkv[..., keys : 2 * keys], qkv[..., 2 * keys :]
    counts = args["key_heads"], args["key_heads"], args["a"].shape[-1]
    return {prefix + name: x.unflatten(-1, (count, -1)) for name, x, count in zip("qkv", parts, counts, strict=True)}


def _unmerged(args: Args) -> Args:
    """As `gdn_chunked` takes them."""
    return args | _FIXED | _heads(args["qkv"], args)


def _allocate_out(args: Args) -> Tensor:
    v = _heads(args["qkv"], args)["v"]
    return v.new_empty(v.shape)


def _run_backward(args: Args) -> None:
    grad_qkv = args["grad_qkv"]
    outs = dict.fromkeys(("grad_q", "grad_k", "grad_v")) if grad_qkv is None else _heads(grad_qkv, args, "grad_")
    run_backward(_unmerged(args) | outs)


_INPUTS = "qkv", *_GATES, "initial_state"
_ARGUMENTS = (
    "Tensor qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias, int key_heads, int key_size, Tensor? cu_seqlens,"
    " Tensor? initial_state, bool l2norm"
)
_backward = Op(
    f"{_NAME}_merged_backward({_ARGUMENTS}, Tensor? grad_out, Tensor? grad_state,"
    f" {', '.join(f'bool wants_grad_{each}' for each in _INPUTS)})"
    f" -> ({', '.join(f'Tensor? grad_{each}' for each in _INPUTS)})",
    run=_run_backward,
)
_forward = Op(
    f"{_NAME}_merged({_ARGUMENTS}, bool wants_state) -> (Tensor out, Tensor? state)",
    results={"out": _allocate_out, "state": lambda args: allocate_state(_unmerged(args))},
    run=lambda args: run_forward(_NAME, _unmerged(args)),
    check=lambda _, args: check_bounds(_NAME, args["qkv"], args["cu_seqlens"]),
    backward=_backward,
)
