"""The norms and the rotation of the queries' and keys' heads, on either tier."""

from typing import NamedTuple

import torch
from torch import Tensor

from arcweld._dense.layers import Norm
from arcweld._dense.products import Product
from arcweld._dense.tiers import ALIGNMENT, PACK, aligned, as_rows, is_fused
from arcweld._layer.rotary import check_positions
from arcweld._library import Args, call_native

_FUSED_HEAD_DIMS = (64, 128, 256)


class Turning(NamedTuple):
    """The arguments of `attention_inputs` that say what happens to each head."""

    head_dim: int
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    interleaved: bool
    q_norm: Norm | None
    k_norm: Norm | None


class _Names(NamedTuple):
    """Of the queries' arguments, or the keys'. Without an `eps` there is no norm."""

    heads: str
    weight: str
    eps: str
    zero_centered: str
    unnormed: str


NORMED = tuple(_Names(side, *(f"{side}_{field}" for field in _Names._fields[1:])) for side in "qk")
HEADS_SCHEMA = "int head_dim, Tensor cos, Tensor sin, Tensor? positions, bool interleaved, " + ", ".join(
    f"Tensor? {names.weight}, float? {names.eps}, bool {names.zero_centered}" for names in NORMED
)


def fits_epilogue(head_dim: int, cos: Tensor) -> bool:
    return head_dim in _FUSED_HEAD_DIMS and cos.shape[-1] % PACK == 0


def aligned_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor | None, Tensor | None]:
    # The kernel needs equal strides, so `aligned` must copy both or neither.
    if cos.stride() != sin.stride() or (cos.data_ptr() - sin.data_ptr()) % ALIGNMENT:
        cos, sin = cos.contiguous(), sin.contiguous()
    return aligned(cos), aligned(sin)


class Heads:
    def __init__(self, args: Args) -> None:
        self._args = args
        self._angles = {name: args[name] for name in ("cos", "sin", "positions", "interleaved")}
        self._fits = fits_epilogue(args["head_dim"], args["cos"])

    def forward(self, product: Product) -> None:
        args = self._args
        if self._fits and product.is_fused():
            return product.run_fused("attention_inputs", self._fused_arguments() | {name: args[name] for name in "qkv"})
        if product.x.is_cpu:
            check_positions("attention_inputs", args)
        projected = [args[names.heads] if args[names.unnormed] is None else args[names.unnormed] for names in NORMED]
        product.run_composed([as_rows(each.flatten(-2)) for each in (*projected, args["v"])])
        for names, x in zip(NORMED, projected, strict=True):
            if args[names.eps] is not None:
                normed = torch.empty_like(x)
                call_native("rms_norm", self._norm(names, x) | {"out": normed})
                x = normed
            call_native("rotary", {"x": x, **self._angles, "out": args[names.heads]})
        return None

    def backward(self) -> Tensor:
        """The gradient of the three projections, side by side. It also fills those of the norms' weights."""
        args = self._args
        upstream = {name: args[name] for name in ("grad_q", "grad_k", "grad_v")}
        grad_q = args["grad_q"]
        if not (self._fits and is_fused(grad_q)):
            parts = *(self._composed_backward(names) for names in NORMED), args["grad_v"]
            with torch.autocast(grad_q.device.type, enabled=False):
                return torch.cat([each.flatten(-2) for each in parts], -1)
        width = sum(each.shape[-2] for each in upstream.values()) * args["head_dim"]
        out = grad_q.new_empty(grad_q.shape[:-2].numel(), width)
        results = {"grad_projected": out} | {f"grad_{names.weight}": args[f"grad_{names.weight}"] for names in NORMED}
        upstream = {name: aligned(each) for name, each in upstream.items()}
        call_native("attention_inputs_backward", upstream | self._fused_arguments() | results)
        return out  # type: ignore[no-any-return]

    def _composed_backward(self, names: _Names) -> Tensor:
        args = self._args
        grad_out = args[f"grad_{names.heads}"]
        grad_normed: Tensor = grad_out.new_empty(grad_out.shape)
        call_native("rotary_backward", {"grad_out": grad_out, **self._angles, "grad_x": grad_normed})
        if args[names.eps] is None:
            return grad_normed
        results = {"grad_x": torch.empty_like(grad_normed), "grad_weight": args[f"grad_{names.weight}"]}
        call_native("rms_norm_backward", self._norm(names, args[names.unnormed]) | {"grad_out": grad_normed, **results})
        return results["grad_x"]  # type: ignore[no-any-return]

    def _norm(self, names: _Names, x: Tensor) -> Args:
        args = self._args
        return {
            "x": x,
            "weight": args[names.weight],
            "eps": args[names.eps],
            "zero_centered": args[names.zero_centered],
        }

    def _fused_arguments(self) -> Args:
        args = self._args
        cos, sin = aligned_tables(args["cos"], args["sin"])
        fused = self._angles | {"cos": cos, "sin": sin}
        for names in NORMED:
            fused[names.weight], fused[names.unnormed] = aligned(args[names.weight]), aligned(args[names.unnormed])
            fused[names.eps], fused[names.zero_centered] = args[names.eps], args[names.zero_centered]
        return fused
