"""RMSNorm, with or without a residual, and LayerNorm."""

import torch
from torch import Tensor

from arcweld._library import Args, Op, like


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension, in fp32 and rounded once.

    Args:
        x: `[..., width]`, in bfloat16, float16 or float32.
        weight: `[width]`, in any of those dtypes. None scales nothing.
        eps: At least 0.
        zero_centered: Scales by `1 + weight`.
        out_dtype: The result's dtype. By default that of `x`, under autocast too.
        gate: In the shape of `x`, and any of those dtypes. The result is multiplied by `silu(gate)` in the same pass.
    """
    _require_float("rms_norm", out_dtype)
    if gate is not None:
        gated: Tensor = _gated_rms_norm(
            x=x, weight=weight, eps=eps, zero_centered=zero_centered, out_dtype=out_dtype, gate=gate, op="rms_norm"
        )
        return gated
    out: Tensor = rms_forward(x=x, weight=weight, eps=eps, zero_centered=zero_centered, out_dtype=out_dtype)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds `x` to the residual stream and normalises the sum, in one pass. The other arguments are `rms_norm`'s.

    Args:
        x: `[..., width]`.
        residual: The same shape, in any float dtype.

    Returns:
        `(normed, summed)`, both differentiable. `summed` is `x + residual` in the residual's dtype, and `normed` is
        `rms_norm` of that, by default in the dtype of `x`.
    """
    _require_float("add_rms_norm", out_dtype)
    results = _add_rms_norm(
        x=x, residual=residual, weight=weight, eps=eps, zero_centered=zero_centered, out_dtype=out_dtype
    )
    return results["out"], results["summed"]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last dimension, in fp32 and rounded once.

    `bias` is `[width]` in any float dtype, or None. The other arguments are `rms_norm`'s.
    """
    _require_float("layer_norm", out_dtype)
    out: Tensor = _layer_norm(x=x, weight=weight, bias=bias, eps=eps, zero_centered=zero_centered, out_dtype=out_dtype)
    return out


def _require_float(op: str, out_dtype: torch.dtype | None) -> None:
    if out_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"{op}: out_dtype must be torch.bfloat16, float16, float32 or None, but is {out_dtype!r}")


def _allocate_out(args: Args) -> Tensor:
    return torch.empty_like(args["x"], dtype=args["out_dtype"], memory_format=torch.contiguous_format)


def _allocate_grad_x(args: Args) -> Tensor:
    return torch.empty_like(args["x"], dtype=args["x_dtype"], memory_format=torch.contiguous_format)


def _allocate_grad_bias(args: Args) -> Tensor:
    x: Tensor = args["x"]
    return x.new_empty(x.shape[-1:], dtype=args["bias_dtype"])


def _keep_the_sum(args: Args) -> Args:
    """It is what was normalised, so neither term is kept."""
    return {"x": args["summed"], "x_dtype": args["x"].dtype}


def differentiate_sum(args: Args) -> Args:
    if args["grad_out"] is None:
        return {"grad_x": args["grad_summed"], "grad_weight": None, "grad_residual": args["grad_summed"]}
    if args["wants_grad_x"] and args["wants_grad_residual"] and args["x_dtype"] == args["x"].dtype:
        # As with any sum, both terms get the very same tensor.
        gradients = _add_rms_backward.by_name(args | {"wants_grad_residual": False})
        return gradients | {"grad_residual": gradients["grad_x"]}
    return _add_rms_backward.by_name(args)


_NORM = "Tensor x, Tensor? weight, float eps, bool zero_centered"
_BACKWARD = f"{_NORM}, Tensor grad_out, bool wants_grad_x, bool wants_grad_weight"
_GRADIENTS = "Tensor? grad_x, Tensor? grad_weight"
rms_backward = Op(f"rms_norm_backward({_BACKWARD}) -> ({_GRADIENTS})")
rms_forward = Op(
    f"rms_norm({_NORM}, ScalarType? out_dtype) -> Tensor out", results={"out": _allocate_out}, backward=rms_backward
)
_gated_rms_norm = Op(
    f"gated_rms_norm({_NORM}, Tensor gate, ScalarType? out_dtype, str op) -> Tensor out",
    results={"out": _allocate_out},
    backward=Op(
        f"gated_rms_norm_backward({_BACKWARD}, Tensor gate, bool wants_grad_gate) -> ({_GRADIENTS}, Tensor? grad_gate)"
    ),
)
_add_rms_backward = Op(
    f"add_rms_norm_backward({_BACKWARD}, bool wants_grad_residual, Tensor? grad_summed, ScalarType x_dtype)"
    f" -> ({_GRADIENTS}, Tensor? grad_residual)",
    results={"grad_x": _allocate_grad_x, "grad_residual": like("x")},
)
_add_rms_norm = Op(
    f"add_rms_norm({_NORM}, Tensor residual, ScalarType? out_dtype) -> (Tensor out, Tensor summed)",
    results={"out": _allocate_out, "summed": like("residual")},
    backward=_add_rms_backward,
    keep=_keep_the_sum,
    differentiate=differentiate_sum,
)
_layer_norm = Op(
    f"layer_norm({_NORM}, Tensor? bias, ScalarType? out_dtype) -> Tensor out",
    results={"out": _allocate_out},
    backward=Op(
        f"layer_norm_backward({_BACKWARD}, bool wants_grad_bias, ScalarType? bias_dtype)"
        f" -> ({_GRADIENTS}, Tensor? grad_bias)",
        results={"grad_bias": _allocate_grad_bias},
    ),
    keep=lambda args: {"bias_dtype": None if args["bias"] is None else args["bias"].dtype},
)
