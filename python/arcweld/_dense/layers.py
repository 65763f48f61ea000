"""What describes a dense layer, and its checks. They are Python's, since C++ has only the fused path."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arcweld._arguments import BOOL, NUMBER, TENSOR, require, wrong_type

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Lora(NamedTuple):
    """A low-rank adapter, which adds `scale * (x @ a.T) @ b.T`. `a` is `[r, K]` and `b` is `[N, r]`."""

    a: Tensor
    b: Tensor
    scale: float


class Linear(NamedTuple):
    """`x @ weight.T + bias`, plus its adapter's term. `weight` is `[N, K]`."""

    weight: Tensor
    bias: Tensor | None = None
    lora: Lora | None = None


Layers = Sequence[Linear | None]
"""Those that share an input."""


class Norm(NamedTuple):
    """The arguments of `rms_norm`."""

    weight: Tensor | None
    eps: float
    zero_centered: bool = False


class Checks:
    """Of one call, against its input `x`."""

    def __init__(self, op: str, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            raise wrong_type(op, "x", TENSOR, x)
        self.op, self.x, self.device = op, x, x.device
        self.tensor("x", x)
        if x.ndim == 0:
            raise ValueError(f"{op}: x must have shape [..., K], but has shape []")
        kind = "cuda" if x.is_cuda else "cpu"
        self._is_autocast = (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(kind)
        self.dtype = torch.get_autocast_dtype(kind) if self._is_autocast else x.dtype
        """Of the products."""

    def tensor(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype] = _FLOATS) -> None:
        if not isinstance(tensor, Tensor):
            raise wrong_type(self.op, name, TENSOR, tensor)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(_name, dict.fromkeys(dtypes)))
            raise TypeError(f"{self.op}: {name} must be {expected}, but is {_name(tensor.dtype)}")
        if tensor.device != self.device:
            raise ValueError(f"{self.op}: {name} must be on {self.device} like x, but is on {tensor.device}")

    def shape(self, name: str, tensor: Tensor, form: str, *sizes: int) -> None:
        if tensor.shape != sizes:
            raise self.wrong_shape(name, tensor, form, *sizes)

    def wrong_shape(self, name: str, tensor: Tensor, form: str, *sizes: int | None) -> ValueError:
        expected = f"{form} = [{', '.join('any' if size is None else str(size) for size in sizes)}]"
        return ValueError(f"{self.op}: {name} must have shape {expected}, but has shape {list(tensor.shape)}")

    def layer(self, name: str, layer: Tensor | Linear, inputs: int, outputs: int | None = None) -> Linear:
        """`name` is empty for a layer whose parts are the call's own arguments."""
        if not isinstance(layer, Linear):
            require(self.op, ("a tensor or a Linear", (Tensor,)), **{name: layer})
            layer = Linear(layer)
        prefix = f"{name}." if name else ""
        weight, bias, lora = layer
        dtypes = _FLOATS if self._is_autocast else (self.dtype,)
        outputs = self._matrix(f"{prefix}weight", weight, dtypes, "[N, K]", outputs, inputs)
        if bias is not None:
            self.tensor(f"{prefix}bias", bias, dtypes)
            self.shape(f"{prefix}bias", bias, "[N]", outputs)
        if lora is not None:
            self._lora(f"{prefix}lora", lora, inputs, outputs)
        return layer

    def _lora(self, name: str, lora: Lora, inputs: int, outputs: int) -> None:
        if not isinstance(lora, Lora):
            raise wrong_type(self.op, name, ("a Lora or None", ()), lora)
        if not isinstance(lora.scale, NUMBER[1]):
            raise wrong_type(self.op, f"{name}.scale", NUMBER, lora.scale)
        rank = self._matrix(f"{name}.a", lora.a, _FLOATS, "[r, K]", None, inputs)
        self._matrix(f"{name}.b", lora.b, _FLOATS, "[N, r]", outputs, rank)

    def _matrix(
        self, name: str, matrix: Tensor, dtypes: Sequence[torch.dtype], form: str, rows: int | None, cols: int
    ) -> int:
        """Gives its rows."""
        self.tensor(name, matrix, dtypes)
        shape = matrix.shape
        if len(shape) != 2 or shape[1] != cols or (rows is not None and shape[0] != rows):
            raise self.wrong_shape(name, matrix, form, rows, cols)
        return shape[0]

    def norm(self, name: str, norm: Norm | None, width: int) -> None:
        if norm is None:
            return
        if not isinstance(norm, Norm):
            raise wrong_type(self.op, name, ("a Norm or None", ()), norm)
        if norm.weight is not None:
            self.tensor(f"{name}.weight", norm.weight)
            self.shape(f"{name}.weight", norm.weight, "[width]", width)
        if not isinstance(norm.eps, NUMBER[1]):
            raise wrong_type(self.op, f"{name}.eps", NUMBER, norm.eps)
        if not isinstance(norm.zero_centered, bool):
            raise wrong_type(self.op, f"{name}.zero_centered", BOOL, norm.zero_centered)
        if not norm.eps >= 0:
            raise ValueError(f"{self.op}: {name}.eps must be at least 0, but is {norm.eps}")

    def residual(self, residual: Tensor | None, width: int) -> None:
        if residual is not None:
            self.tensor("residual", residual, (self.dtype, torch.float32))
            self.shape("residual", residual, "[..., N]", *self.x.shape[:-1], width)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
