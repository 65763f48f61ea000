"""Modules that stand in for PyTorch's: they are subclasses, with the same arguments and the same state dicts."""

from typing import Any

import torch
from torch import Tensor

from arcweld._layer.norm import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `arcweld.rms_norm`. As there, `eps=None` means float32's machine epsilon.

    With `zero_centered` it scales by `1 + weight`, and the weight starts at 0.
    """

    def __init__(
        self, *args: Any, zero_centered: bool = False, out_dtype: torch.dtype | None = None, **kwargs: Any
    ) -> None:
        self.zero_centered, self.out_dtype = zero_centered, out_dtype
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _center_weight(self)

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        rows, weight = _as_rows(self, x), _flat(self.weight)
        return rms_norm(rows, weight, eps, zero_centered=self.zero_centered, out_dtype=self.out_dtype).view(x.shape)

    def extra_repr(self) -> str:
        return super().extra_repr() + _own_options(self)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `arcweld.layer_norm`.

    With `zero_centered` it scales by `1 + weight`, and the weight starts at 0.
    """

    def __init__(
        self, *args: Any, zero_centered: bool = False, out_dtype: torch.dtype | None = None, **kwargs: Any
    ) -> None:
        self.zero_centered, self.out_dtype = zero_centered, out_dtype
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _center_weight(self)

    def forward(self, input: Tensor) -> Tensor:
        rows, weight, bias = _as_rows(self, input), _flat(self.weight), _flat(self.bias)
        out = layer_norm(rows, weight, bias, self.eps, zero_centered=self.zero_centered, out_dtype=self.out_dtype)
        return out.view(input.shape)

    def extra_repr(self) -> str:
        return super().extra_repr() + _own_options(self)


def _center_weight(norm: RMSNorm | LayerNorm) -> None:
    if norm.zero_centered and norm.elementwise_affine:
        torch.nn.init.zeros_(norm.weight)


def _as_rows(norm: RMSNorm | LayerNorm, x: Tensor) -> Tensor:
    shape = norm.normalized_shape
    if x.shape[-len(shape) :] != shape:
        name = type(norm).__name__
        raise ValueError(f"{name}: the input's shape must end in {list(shape)}, but is {list(x.shape)}")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()


def _own_options(norm: RMSNorm | LayerNorm) -> str:
    options = {"zero_centered": norm.zero_centered, "out_dtype": norm.out_dtype}
    return "".join(f", {name}={value}" for name, value in options.items() if value)
