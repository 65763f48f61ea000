"""One linear layer in FP8, with its quantisation, beside the bare FP8 products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Variant
from arcweld.bench._scaled_mm import ScaledProducts
from arcweld.bench._suites.dense.products import cublas, linear


def fp8_reference(x: Tensor, weight: Tensor) -> Tensor:
    """The truth isn't quantised, so the tolerance is twice the error of FP8."""
    return reference.linear(x, weight, precision=None if x.dtype == torch.float64 else "fp8")


def _make_products(x: Tensor, weight: Tensor) -> dict[str, Any]:
    return {"products": ScaledProducts(len(x), len(weight), x.shape[1], x.device)}


def _floor_backward(_outputs: Sequence[Tensor], _upstream: Any, /, products: ScaledProducts, **_: Tensor) -> None:
    products.backward(trained=True)


linear_fp8 = replace(
    linear,
    name="linear_fp8",
    cpu_shapes=[(128, 256, 128)],
    reference=fp8_reference,
    floor=Variant(
        "the bare FP8 products",
        lambda products, **_: products.forward(),
        prepare=_make_products,
        backward=_floor_backward,
    ),
    variants=[
        Variant("arcweld", partial(arcweld.linear, precision="fp8")),
        Variant("eager-16-bit", cublas, peer=True),
    ],
)
