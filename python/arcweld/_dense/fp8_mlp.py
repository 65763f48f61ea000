"""An MLP in FP8 whose backward is one op, so that the gradient of the gate and up never exists in 16 bits.

A bias or an adapter would need that. To autograd the op is the whole MLP, but forward it is only the down layer.
"""

from collections.abc import Sequence

from torch import Tensor

from arcweld._dense.fp8 import Fp8Product
from arcweld._dense.gates import gating_of
from arcweld._dense.joints import Joint, JointBackward
from arcweld._dense.layers import Linear
from arcweld._dense.linear import declare_layer
from arcweld._dense.precisions import PRECISIONS
from arcweld._dense.quantize import Fp8, multiply_columns, padded, quantize_columns, quantize_gate_gradients, transpose
from arcweld._dense.tiers import as_rows, cast
from arcweld._layer.activation import GATE_SCHEMA
from arcweld._library import Args

_FP8 = PRECISIONS["fp8"]


def are_bare_and_trained(*layers: Linear | None) -> bool:
    return all(
        each is None or (each.bias is None and each.lora is None and each.weight.requires_grad) for each in layers
    )


def finish_bare_mlp(inputs: Args, hidden: Args, gating: Args, down: Linear, residual: Tensor | None) -> Tensor:
    """`inputs` and `hidden` are the arguments and the results of the first product, which autograd hasn't seen."""
    first = {ours: inputs[theirs] for ours, theirs in _FIRST_PRODUCT.items()}
    args = {"gate_up": hidden["out"], "activated": hidden["activated"], **_FP8.operands(hidden["activated"], [down])}
    out: Tensor = _mlp.by_name(first | args | gating | {"residual": residual})["out"]
    return out


def _input_gradient(upstream: Fp8, weights: Sequence[Tensor], out: Tensor) -> None:
    joined = quantize_columns(weights, upstream.values.shape[1])
    Fp8Product(out, [joined.values], [None], quantized=upstream, col_scales=joined.scales).linear(out)


def _through_down(args: Args) -> tuple[Fp8, Fp8]:
    """The gradient of the gate and up, by columns and upright. What else it allocates is free on return."""
    gate_up, scales = as_rows(args["gate_up"]), args["x_scales"]
    upstream = cast(as_rows(args["grad_out"]), gate_up.dtype)
    count, width = upstream.shape
    upright = Fp8.empty(count, width, upstream.device)
    columns = quantize_columns([upstream], padded(count), scales, upright)
    grad_activated = gate_up.new_empty(count, gate_up.shape[1] // 2)
    _input_gradient(upright, [args["weight0"]], grad_activated)
    factors = args["normed_scales"]
    by_columns, by_rows, activated = quantize_gate_gradients(grad_activated, gate_up, gating_of(args), factors, scales)
    multiply_columns(columns, activated, args["grad_weight0"])
    return by_columns, by_rows


def _run_backward(args: Args) -> None:
    columns, upright = _through_down(args)
    if args["grad_normed"] is not None:
        _input_gradient(upright, [args[name] for name in _FIRST_LAYERS if args[name] is not None], args["grad_normed"])
    transposed = transpose(args["normed8"], args["normed_scales"], columns.values.shape[1])
    multiply_columns(columns, transposed, args["grad_weights"])


_FIRST_LAYERS = ("gate", "up")
_FIRST_PRODUCT = {"normed": "x", "normed8": "x8", "normed_scales": "x_scales", "gate": "weight0", "up": "weight1"}
_SHARED = f"Tensor normed8, Tensor normed_scales, Tensor gate, Tensor? up, Tensor gate_up, {GATE_SCHEMA}"
_INPUTS = ("normed", "gate", "up", "weight0", "residual")
_backward = JointBackward(
    f"mlp_fp8_backward(Tensor grad_out, {_SHARED}, Tensor x_scales, Tensor weight0, "
    f"{', '.join(f'bool wants_grad_{name}' for name in _INPUTS)}) -> "
    "(Tensor? grad_normed, Tensor? grad_weights, Tensor? grad_weight0, Tensor? grad_residual)",
    {"grad_weights": Joint(*_FIRST_LAYERS)},
    results={
        "grad_normed": lambda args: args["gate_up"].new_empty(*args["gate_up"].shape[:-1], args["normed8"].shape[1])
    },
    run=_run_backward,
)
_mlp = declare_layer("mlp", _FP8, "activated", _backward, None, f"Tensor normed, Tensor activated, {_SHARED}")
