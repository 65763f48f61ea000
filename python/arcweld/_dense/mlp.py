"""A gated MLP, as two ops.

The first gives the gate and up, and their activation. The second multiplies that activation, but autograd sees it as
a function of the gate and up. So only those are kept, and its backward's epilogue makes the activation again.
Where it can, it writes their gradient over them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from arcweld._arguments import STRING, needs_gradient, require
from arcweld._dense.backward import declare_backward
from arcweld._dense.direct import direct_mlp
from arcweld._dense.fp8_mlp import are_bare_and_trained, finish_bare_mlp
from arcweld._dense.gates import activate, differentiate_gate, gating_of
from arcweld._dense.layers import Checks, Linear, Norm
from arcweld._dense.linear import apply_layer, declare_layer, declare_plain_backward
from arcweld._dense.precisions import PRECISIONS, Precision, check_precision
from arcweld._dense.slots import PACKED_SCHEMA, layers_schema, total_width
from arcweld._dense.spent import is_spent
from arcweld._dense.tiers import aligned_rows, as_rows
from arcweld._layer.activation import GATE_SCHEMA, Swiglu, gate_arguments
from arcweld._library import Args, Op, like
from arcweld._library.eager import is_plain_call, lacks_memory


def mlp(
    x: Tensor,
    gate: Tensor | Linear,
    up: Tensor | Linear | None,
    down: Tensor | Linear,
    *,
    kind: str | Swiglu = "silu",
    norm: Norm | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """`residual + down(f(gate(h)) * up(h))`, with `h = norm(x)`. Dtypes are as in `linear`.

    Args:
        x: `[..., K]`.
        gate: A weight `[F, K]`, or a `Linear`. Without `up` it is `[2 * F, K]`, gate half first.
        up: Like `gate`.
        down: A weight `[N, F]`, or a `Linear`.
        kind: As for `gated_activation`.
        norm: An RMS norm over K.
        residual: `[..., N]`. It may be `x` itself.
        precision: As for `linear`.
    """
    check = Checks("mlp", x)
    if not isinstance(kind, Swiglu):
        require("mlp", STRING, kind=kind)
    gate = check.layer("gate", gate, x.shape[-1])
    width = gate.weight.shape[0]
    if up is not None:
        up = check.layer("up", up, x.shape[-1], width)
    elif width % 2:
        raise ValueError(f"mlp: without up, gate.weight must have an even number of rows, but has {width}")
    down = check.layer("down", down, width // 2 if up is None else width)
    check.norm("norm", norm, x.shape[-1])
    check.residual(residual, down.weight.shape[0])
    if precision is not None:
        check_precision("mlp", precision, gate=gate, up=up, down=down)
    call = x, [gate] if up is None else [gate, up], down, gate_arguments(kind), norm, residual, check.dtype
    out = direct_mlp(_by_ops, *call) if precision is None else None
    return _by_ops(*call, precision) if out is None else out


def _by_ops(
    x: Tensor,
    firsts: Sequence[Linear],
    down: Linear,
    gating: Args,
    norm: Norm | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    precision: str | None = None,
) -> Tensor:
    gate, up = firsts[0], firsts[1] if len(firsts) > 1 else None
    inputs, passed_on = PRECISIONS[precision].enter(x, norm, dtype, [gate, up], passes_on=residual is x)
    residual, operands = passed_on if residual is x else residual, PRECISIONS[precision].operands
    is_recorded = needs_gradient(inputs["x"], *_parameters(gate), *_parameters(up), *_parameters(down))
    if precision == "fp8" and is_recorded and are_bare_and_trained(gate, up, down) and x.numel():
        with torch.no_grad():
            hidden = _gated[precision].by_name(inputs | gating | {"wants_out": True})
        return finish_bare_mlp(inputs, hidden, gating, down, residual)
    hidden = _gated[precision].by_name(inputs | gating | {"wants_out": is_recorded})
    activated = hidden["activated"]
    if not is_recorded:
        return apply_layer(activated, down, residual, precision)
    args = {"x": hidden["out"], "activated": activated, **gating, **operands(activated, [down])}
    out: Tensor = _down[precision].by_name(args | {"residual": residual})["out"]
    return out


def _parameters(layer: Linear | None) -> tuple[Tensor | None, ...]:
    if layer is None:
        return ()
    return layer[:2] if layer.lora is None else (*layer[:2], *layer.lora[:2])


def _run_gated(precision: Precision, args: Args) -> None:
    product = precision.product.of(args["x"], args)
    gate_up, activated = args["out"], args["activated"]
    widths = [activated.shape[-1]] * 2
    if len(product.weights) == 1:
        (weight,), (bias,) = product.weights, product.biases
        product.weights = list(weight.split(widths))
        product.biases = [None, None] if bias is None else list(bias.split(widths))
    if product.is_fused():
        return product.run_fused("gated_linear", {**gating_of(args), "gate_up": gate_up, "activated": activated})
    activated = as_rows(activated)
    gate_up = activated.new_empty(len(activated), sum(widths)) if gate_up is None else as_rows(gate_up)
    product.run_composed(gate_up.split(widths, 1))
    return activate(gate_up, gating_of(args), activated)


def _run_down_backward(precision: Precision, args: Args) -> None:
    upstream = precision.upstream(args["grad_out"], args)
    gate_up, grad_gate_up = args["x"], args["grad_x"]
    shape = gate_up.shape[:-1].numel(), gate_up.shape[-1] // 2
    needs_activated = args["grad_weights"] is not None or args["grad_a0"] is not None
    is_fused = grad_gate_up is not None and upstream.is_fused()
    activated = None if is_fused and not needs_activated else gate_up.new_empty(*shape)
    if is_fused:
        results = {"grad_gate_up": grad_gate_up, "activated": activated}
        upstream.run_fused("gated_linear_backward", {"gate_up": aligned_rows(gate_up), **gating_of(args), **results})
    elif grad_gate_up is not None:
        upstream.input_gradient(grad_activated := gate_up.new_empty(*shape))
        differentiate_gate(as_rows(gate_up), gating_of(args), grad_activated, as_rows(grad_gate_up), activated)
    elif needs_activated and activated is not None:
        activate(as_rows(gate_up), gating_of(args), activated)
    upstream.parameter_gradients(activated)


def _may_overwrite(args: Args, backward: Op) -> bool:
    """Only in a call that won't reach the dispatcher: no op there returns an input."""
    return is_plain_call(args, backward.declared) and not lacks_memory(args["grad_out"]) and is_spent(args["x"])


def _declare_gated(precision: Precision) -> Op:
    return Op(
        f"gated_linear{precision.suffix}(Tensor x{precision.schema}, {layers_schema(2)}, {PACKED_SCHEMA},"
        f" {GATE_SCHEMA}, bool wants_out) -> (Tensor? out, Tensor activated)",
        results={
            "out": lambda args: args["x"].new_empty(*args["x"].shape[:-1], total_width(args)),
            "activated": lambda args: args["x"].new_empty(*args["x"].shape[:-1], total_width(args) // 2),
        },
        run=partial(_run_gated, precision),
        backward=declare_plain_backward("gated_linear", 2, precision),
        keep=precision.keep,
    )


def _declare_down(precision: Precision) -> Op:
    backward = declare_backward(
        f"gated_down{precision.suffix}",
        1,
        f"Tensor grad_out{precision.schema}, {GATE_SCHEMA}, bool overwrites_x",
        "residual",
        grad_x=lambda args: args["x"].detach() if args["overwrites_x"] else like("x")(args),
        run=partial(_run_down_backward, precision),
    )
    return declare_layer(
        "gated_down",
        precision,
        "activated",
        backward,
        keep=lambda args: {"dtype": args["x"].dtype, "x8": None},
        arguments=f"Tensor x, Tensor activated, {GATE_SCHEMA}",
        decide=lambda args: {"overwrites_x": _may_overwrite(args, backward)},
    )


_gated = {name: _declare_gated(each) for name, each in PRECISIONS.items()}
_down = {name: _declare_down(each) for name, each in PRECISIONS.items()}
