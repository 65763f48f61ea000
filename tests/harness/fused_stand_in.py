"""Puts the CPU on the dense ops' fused tier, so that its Python runs without a GPU.

C++ still checks each call. Then PyTorch does the arithmetic of Hopper's kernel.
"""

import torch

from arcweld._dense import adapters, gates, heads, slots, tiers
from arcweld._dense.direct import admission, products
from arcweld._dense.tiers import as_rows
from arcweld._library import NativeFunction


def _product(args):
    biases = [args.get(slot.bias) for slot in slots.SLOTS]
    layers = zip(slots.weights_of(args), biases, strict=False)
    sums = torch.cat([as_rows(args["x"]).float() @ w.float().T + (0 if b is None else b) for w, b in layers], 1)
    return sums if args["xa"] is None else sums + as_rows(args["xa"]).float() @ args["lora_b"].float().T


def _input_gradient(args):
    sums = args["grad_out"].float() @ torch.cat(slots.weights_of(args)).float()
    return sums if args["grad_xa"] is None else sums + args["grad_xa"].float() @ args["lora_a"].float()


def _store(out, values):
    if out is not None:
        out.copy_(values.reshape(out.shape))


def _pack_adapters(args):
    args["lora_a"].zero_(), args["lora_b"].zero_()
    for slot, rows, ranks in slots.blocks(args):
        if args[slot.a] is not None:
            args["lora_a"][ranks] = args[slot.a]
            args["lora_b"][rows, ranks] = args[slot.b].float() * args[slot.scale]
    _store(args["xa"], args["x"].float() @ args["lora_a"].float().T)


def _linear(args):
    _store(args["out"], _product(args) + (0 if args["residual"] is None else as_rows(args["residual"])))


def _gated_linear(args):
    _store(args["gate_up"], gate_up := _product(args).to(args["x"].dtype))
    gates.activate(gate_up, gates.gating_of(args), as_rows(args["activated"]))


def _gated_linear_backward(args):
    gate_up, gradient = as_rows(args["gate_up"]).clone(), _input_gradient(args).to(args["gate_up"].dtype)
    activated = torch.empty_like(gradient) if args["activated"] is None else args["activated"]
    gates.differentiate_gate(gate_up, gates.gating_of(args), gradient, as_rows(args["grad_gate_up"]), activated)


class _Projections:
    def __init__(self, args):
        self.x, self._parts = args["x"], _product(args).split(slots.widths(args), 1)

    def is_fused(self):
        return False

    def run_composed(self, outs):
        for out, part in zip(outs, self._parts, strict=True):
            out.copy_(part)


def _attention_inputs_backward(args):
    turned = heads.Heads(args | {"head_dim": None})  # No epilogue fits that.
    _store(args["grad_projected"], turned.backward())


def _adapter_blocks(args):
    row = rank = 0
    for index in range(args["layers"]):
        rows, ranks = slice(row, row := row + args[f"rows{index}"]), slice(rank, rank := rank + args[f"rank{index}"])
        yield args[f"gradient{index}"], rows, ranks, args[f"scale{index}"]


def _adapters_backward_b(args):
    grad_out = args["grad_out"].float()
    _store(args["grad_xa"], grad_out @ args["lora_b"].float())
    for gradient, rows, ranks, scale in _adapter_blocks(args):
        _store(gradient, scale * grad_out[:, rows].T @ args["xa"][:, ranks].float())


def _adapters_backward_a(args):
    for gradient, _, ranks, _ in _adapter_blocks(args):
        _store(gradient, args["grad_xa"][:, ranks].float().T @ args["x"].float())


_KERNELS = {
    "pack_adapters": _pack_adapters,
    "linear": _linear,
    "linear_backward": lambda args: _store(args["grad_x"], _input_gradient(args)),
    "gated_linear": _gated_linear,
    "gated_linear_backward": _gated_linear_backward,
    "attention_inputs": lambda args: heads.Heads(args | {"head_dim": None}).forward(_Projections(args)),
    "attention_inputs_backward": _attention_inputs_backward,
    "adapters_backward_b": _adapters_backward_b,
    "adapters_backward_a": _adapters_backward_a,
}


def install(monkeypatch):
    real = NativeFunction.__call__

    def call(function, *values):
        try:
            real(function, *values)
        except RuntimeError as error:
            if "needs Hopper" not in str(error):
                raise
            # Through `data`, since a kernel's writes don't count as a tensor's versions.
            memory = (each.data if isinstance(each, torch.Tensor) else each for each in values)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                _KERNELS[function.name](dict(zip(function.arguments, memory, strict=True)))

    monkeypatch.setattr(NativeFunction, "__call__", call)
    for module in (tiers, admission):
        monkeypatch.setattr(module, "has_kernels", lambda x: x.is_cpu)
    for module in (adapters, products):
        monkeypatch.setattr(module, "padded_rank", lambda x, rank: max(1, -(-rank // 64)) * 64)
