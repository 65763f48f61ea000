"""A layer's three products in FP8, as a floor has them: with row scales and fast accumulation, and no quantisation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def _product(rows: int, cols: int, depth: int, device: torch.device) -> Callable[[], Tensor]:
    cols, depth = (-(-size // 16) * 16 for size in (cols, depth))
    a, b = (torch.randn(size, depth, device=device).mul_(64).to(torch.float8_e4m3fn) for size in (rows, cols))
    if device.type == "cpu":  # Not every CPU has PyTorch's FP8 product.
        return partial(torch.mm, a.float(), b.float().T)
    scales = torch.ones(rows, 1, device=device), torch.ones(1, cols, device=device)
    return partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)


class ScaledProducts:
    """On random operands."""

    def __init__(self, rows: int, width: int, depth: int, device: torch.device) -> None:
        self.forward = _product(rows, width, depth, device)
        self._input_gradient = _product(rows, depth, width, device)
        self._weight_gradient = _product(width, depth, rows, device)

    def backward(self, *, trained: bool) -> None:
        self._input_gradient()
        if trained:
            self._weight_gradient()
