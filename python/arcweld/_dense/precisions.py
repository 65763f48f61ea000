"""What differs between the precisions of the products. Each op is declared once for each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from arcweld._arguments import STRING, optional, require
from arcweld._dense.adapters import with_adapters
from arcweld._dense.backward import keep_input
from arcweld._dense.fp8 import Fp8Product, Fp8Upstream, keep_quantized, normalize_and_quantize, with_quantized_input
from arcweld._dense.gradients import Upstream
from arcweld._dense.layers import Layers, Linear, Norm
from arcweld._dense.normalize import normalize, normalize_only
from arcweld._dense.products import Product
from arcweld._dense.quantize import GRANULE
from arcweld._dense.tiers import cast, optional_rows
from arcweld._library import Args


class Precision(NamedTuple):
    suffix: str
    """Of the ops' names."""
    schema: str
    """The arguments that it adds to both passes."""
    norm: Callable[[torch.dtype, Layers, Tensor, Norm], tuple[Tensor, ...]]
    """A `Normalizer`, given the products' dtype and the layers."""
    operands: Callable[..., Args]
    """Those arguments, with the layers' and the packed adapters', from the input, the layers and the norm's others."""
    keep: Callable[[Args], Args]
    product: type[Product]
    upstream: type[Upstream]

    def enter(
        self, x: Tensor, norm: Norm | None, dtype: torch.dtype, layers: Layers, *, passes_on: bool
    ) -> tuple[Args, Tensor]:
        """The arguments of a block's first product, and `x` as `normalize` gives it."""
        if norm is None:
            normed, others = cast(x, dtype), []
        else:
            x, normed, *others = normalize(x, norm, partial(self.norm, dtype, layers), passes_on=passes_on)
        return {"x": normed, **self.operands(normed, layers, *others)}, x

    def differentiate(self, grad_out: Tensor, args: Args) -> None:
        upstream = self.upstream(grad_out, args)
        if args["grad_x"] is not None:
            upstream.input_gradient(args["grad_x"])
        upstream.parameter_gradients(optional_rows(args["x"]))


PRECISIONS = {
    None: Precision("", "", normalize_only, with_adapters, keep_input, Product, Upstream),
    "fp8": Precision(
        "_fp8",
        ", Tensor? x8, Tensor? x_scales",
        normalize_and_quantize,
        with_quantized_input,
        keep_quantized,
        Fp8Product,
        Fp8Upstream,
    ),
}


def fits_fp8(*widths: int) -> bool:
    return all(width > 0 and width % GRANULE == 0 for width in widths)


def check_precision(op: str, precision: str | None, **layers: Linear | None) -> None:
    require(op, optional(STRING), precision=precision)
    if precision not in PRECISIONS:
        raise ValueError(f'{op}: precision must be None or "fp8", but is "{precision}"')
    for name, layer in layers.items():
        if precision is not None and layer is not None and not fits_fp8(*layer.weight.shape):
            raise ValueError(
                f'{op}: with precision="fp8", both sizes of {name} must be positive multiples of {GRANULE}, '
                f"but it has shape {list(layer.weight.shape)}"
            )
