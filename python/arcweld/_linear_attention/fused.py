"""The delta rule's two passes on Hopper's kernels."""

import torch
from torch import Tensor

from arcweld._dense.tiers import aligned, has_kernels
from arcweld._library import Args, call_native
from arcweld._linear_attention.passes import gate_names

HEAD_SIZE = 128


def is_fused(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """fp16 isn't: the kernels round states and their gradients to the inputs' dtype, and need bf16's range for that."""
    fits = all(x.dtype == torch.bfloat16 and x.shape[3] == HEAD_SIZE and x.numel() > 0 for x in (q, k, v))
    return fits and has_kernels(q)


def run_forward(args: Args) -> None:
    call_native("chunked_delta_rule", _problem(args) | {"out": args["out"], "state": args["state"]})


def run_backward(args: Args) -> None:
    # The kernels write these whether or not they are wanted.
    gradients: Args = {f"grad_{name}": _or_new(args[f"grad_{name}"], args[name]) for name in "qkv"}
    gradients |= {f"grad_{native}": args[f"grad_{name}"] for native, name in zip("ab", gate_names(args), strict=True)}
    gradients |= {name: args.get(name) for name in ("grad_A_log", "grad_dt_bias")}
    grad_out = args["v"].new_zeros(args["v"].shape) if args["grad_out"] is None else _vectors(args["grad_out"])
    grad_initial = args["grad_initial_state"]
    is_narrow = grad_initial is not None and grad_initial.dtype != torch.float32
    in_fp32 = torch.empty_like(grad_initial, dtype=torch.float32) if is_narrow else grad_initial
    states = {"grad_state": args["grad_state"], "grad_initial_state": in_fp32}
    call_native("chunked_delta_rule_backward", _problem(args) | {"grad_out": grad_out} | gradients | states)
    if is_narrow:
        grad_initial.copy_(in_fp32)


def _problem(args: Args) -> Args:
    state = args["initial_state"]
    return {
        **{name: _vectors(args[name]) for name in "qkv"},
        **{native: _by_token(args[name]) for native, name in zip("ab", gate_names(args), strict=True)},
        **{name: args.get(name) for name in ("A_log", "dt_bias", "cu_seqlens", "state_layout", "scale", "l2norm")},
        "initial_state": None if state is None else state.float(),
    }


def _by_token(x: Tensor) -> Tensor:
    """Or a copy, unless its first two axes merge."""
    return x if 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1) else x.contiguous()


def _vectors(x: Tensor) -> Tensor | None:
    return aligned(_by_token(x))


def _or_new(gradient: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(x.shape) if gradient is None else gradient
