"""Matrix products on PyTorch, kept clear of a fault in cuBLAS. Every 16-bit product of ours that it runs comes here.

When cuBLAS splits a sum into more parts than its last k-step has terms, it may silently leave those terms out.
"""

import math

import torch
from torch import Tensor

_STEP_BYTES, _LARGEST_TILE = 128, 256
_MOST_SPLIT_TILES = 320  # It splits only while tiles leave multiprocessors idle. This is two waves of the largest GPU.


def endangered_terms(left: Tensor, right: Tensor) -> int:
    """How many of the sum's last terms it might drop."""
    steps, tail = divmod(left.shape[1], _STEP_BYTES // left.itemsize)
    if not (tail and steps > 1 and left.is_cuda and left.itemsize <= 2):
        return 0
    tiles = math.prod(-(-size // _LARGEST_TILE) for size in (left.shape[0], right.shape[1]))
    return tail if tail * tiles < _MOST_SPLIT_TILES else 0


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return multiply(left, right, left.new_empty((left.shape[0], right.shape[1]), dtype=dtype))


def multiply(left: Tensor, right: Tensor, out: Tensor, addend: Tensor | None = None) -> Tensor:
    """`addend + left @ right`, rounded once to the dtype of `out`. Autocast leaves a product with `out` alone.

    With an `addend`, which may be `out` itself, all four have one dtype.
    """
    if tail := endangered_terms(left, right):
        sums = product(left[:, :-tail], right[:-tail], torch.float32)
        sums.addmm_(left[:, -tail:].float(), right[-tail:].float())
        return out.copy_(sums if addend is None else sums.add_(addend))
    if addend is not None:
        return torch.addmm(addend, left, right, out=out)
    if out.dtype == left.dtype:
        return torch.mm(left, right, out=out)
    if out.dtype != torch.float32:
        return out.copy_(product(left, right, torch.float32))
    is_refused = left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if left.is_cuda and left.numel() and not is_refused:
        return torch.mm(left, right, torch.float32, out=out)
    return torch.mm(left.float(), right.float(), out=out)
