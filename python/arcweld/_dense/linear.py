"""One dense layer."""

from collections.abc import Callable

from torch import Tensor

from arcweld._dense.backward import allocate_grad_x, declare_backward
from arcweld._dense.direct import direct_linear
from arcweld._dense.layers import Checks, Linear, Lora
from arcweld._dense.precisions import PRECISIONS, Precision, check_precision
from arcweld._dense.slots import PACKED_SCHEMA, layers_schema
from arcweld._dense.tiers import cast
from arcweld._library import Args, Op


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """`residual + x @ weight.T + bias`, with an adapter's term inside the same product. It follows autocast.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32.
        weight: `[N, K]`. Outside autocast, it has the dtype of `x`, and so has `bias`.
        bias: `[N]`.
        lora: In any float dtype.
        residual: `[..., N]`, in the product's dtype or float32. The result has its dtype.
        precision: "fp8" runs the products of both passes in E4M3. Each weight's sizes must then be multiples of 16.
    """
    check = Checks("linear", x)
    layer = check.layer("", Linear(weight, bias, lora), x.shape[-1])
    check.residual(residual, weight.shape[0])
    if precision is not None:
        check_precision("linear", precision, weight=layer)
    x = cast(x, check.dtype)
    out = direct_linear(apply_layer, x, layer, residual) if precision is None else None
    return apply_layer(x, layer, residual, precision) if out is None else out


def apply_layer(x: Tensor, layer: Linear, residual: Tensor | None, precision: str | None = None) -> Tensor:
    """`linear` by its declared op, on checked arguments."""
    args = {"x": x, **PRECISIONS[precision].operands(x, [layer]), "residual": residual}
    return _linear[precision].by_name(args)["out"]  # type: ignore[no-any-return]


def declare_layer(
    name: str,
    precision: Precision,
    source: str,
    backward: Op,
    keep: Callable[[Args], Args] | None,
    arguments: str = "Tensor x",
    decide: Callable[[Args], Args] = lambda _: {},
) -> Op:
    """An op that applies one layer to its argument `source`, and adds a residual.

    `decide` gives those of backward's arguments that only backward can know.
    """

    def allocate(args: Args) -> Tensor:
        x: Tensor = args[source]
        dtype = x.dtype if args["residual"] is None else args["residual"].dtype
        return x.new_empty(*x.shape[:-1], args["weight0"].shape[0], dtype=dtype)

    def run(args: Args) -> None:
        precision.product.of(args[source], args).linear(args["out"], args["residual"])

    def differentiate(args: Args) -> Args:
        """As with any sum, the residual gets the very tensor that arrived."""
        passed_on = args["grad_out"] if args["wants_grad_residual"] else None
        return backward.by_name(args | decide(args) | {"wants_grad_residual": False}) | {"grad_residual": passed_on}

    return Op(
        f"{name}{precision.suffix}({arguments}{precision.schema}, {layers_schema(1)}, {PACKED_SCHEMA},"
        " Tensor? residual) -> Tensor out",
        results={"out": allocate},
        run=run,
        backward=backward,
        keep=keep,
        differentiate=differentiate,
        saves_first=True,
    )


def declare_plain_backward(name: str, count: int, precision: Precision, *others: str) -> Op:
    """Of an op whose result is that of its `count` layers."""
    return declare_backward(
        name + precision.suffix,
        count,
        f"Tensor grad_out{precision.schema}",
        *others,
        grad_x=allocate_grad_x,
        run=lambda args: precision.differentiate(args["grad_out"], args),
    )


_linear = {
    name: declare_layer("linear", each, "x", declare_plain_backward("linear", 1, each, "residual"), each.keep)
    for name, each in PRECISIONS.items()
}
