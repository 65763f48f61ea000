"""Modules that stand in for PyTorch's: they are subclasses, with the same arguments and the same state dicts."""

from typing import Any

import torch
from torch import Tensor

from arcweld._layer.norm import layer_norm, rms_norm
from arcweld._loss.losses import cross_entropy

__all__ = ["CrossEntropyLoss", "LayerNorm", "RMSNorm"]


class _Norm(torch.nn.Module):
    """What both norms add to PyTorch's class, which follows this one among their bases."""

    normalized_shape: tuple[int, ...]
    weight: torch.nn.Parameter

    def __init__(
        self, *args: Any, zero_centered: bool = False, out_dtype: torch.dtype | None = None, **kwargs: Any
    ) -> None:
        self.zero_centered, self.out_dtype = zero_centered, out_dtype
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered and self.elementwise_affine:
            torch.nn.init.zeros_(self.weight)

    def extra_repr(self) -> str:
        options = {"zero_centered": self.zero_centered, "out_dtype": self.out_dtype}
        return super().extra_repr() + "".join(f", {name}={value}" for name, value in options.items() if value)

    def _as_rows(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            name = type(self).__name__
            raise ValueError(f"{name}: the input's shape must end in {list(shape)}, but is {list(x.shape)}")
        return x.flatten(-len(shape))


class RMSNorm(_Norm, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `arcweld.rms_norm`. As there, `eps=None` means float32's machine epsilon.

    With `zero_centered` it scales by `1 + weight`, and the weight starts at 0.
    """

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        rows, weight = self._as_rows(x), _flat(self.weight)
        return rms_norm(rows, weight, eps, zero_centered=self.zero_centered, out_dtype=self.out_dtype).view(x.shape)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `arcweld.layer_norm`.

    With `zero_centered` it scales by `1 + weight`, and the weight starts at 0.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows, weight, bias = self._as_rows(input), _flat(self.weight), _flat(self.bias)
        out = layer_norm(rows, weight, bias, self.eps, zero_centered=self.zero_centered, out_dtype=self.out_dtype)
        return out.view(input.shape)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `arcweld.cross_entropy`, for targets that are indices. The loss is float32.

    As there, the classes are dimension 1 of a batch.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input.movedim(1, -1) if input.ndim > 2 else input,
            target,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            class_weight=self.weight,
            ignore_index=self.ignore_index,
        )


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
