"""What differs between the precisions of the products. Each op is declared once for each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from arcweld._arguments import STRING, optional, require
from arcweld._dense.adapters import with_adapters
from arcweld._dense.fp8 import Fp8Product, Fp8Upstream, keep_quantized, with_quantized_input
from arcweld._dense.gradients import Upstream, keep_input
from arcweld._dense.layers import Linear
from arcweld._dense.products import Product
from arcweld._dense.quantize import GRANULE
from arcweld._dense.tiers import as_rows, optional_rows
from arcweld._library import Args


class Precision(NamedTuple):
    suffix: str
    """Of the ops' names."""
    schema: str
    """The arguments that it adds to both passes."""
    operands: Callable[[Tensor, Sequence[Linear | None]], Args]
    """Those, with the layers' and the packed adapters'."""
    keep: Callable[[Args], Args]
    product: type[Product]
    upstream: type[Upstream]

    def differentiate(self, grad_out: Tensor, args: Args) -> None:
        upstream = self.upstream(grad_out, args)
        if args["grad_x"] is not None:
            upstream.input_gradient(as_rows(args["grad_x"]))
        upstream.parameter_gradients(optional_rows(args["x"]))


PRECISIONS = {
    None: Precision("", "", with_adapters, keep_input, Product, Upstream),
    "fp8": Precision(
        "_fp8", ", Tensor? x8, Tensor? x_scales", with_quantized_input, keep_quantized, Fp8Product, Fp8Upstream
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
