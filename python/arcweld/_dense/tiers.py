"""Which calls Hopper's fused kernels take. It is asked when an op runs, since tracing sees no addresses."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from arcweld._modes import is_portable_forced
from arcweld._native import native

ALIGNMENT = 16  # Bytes.
_STRIDE_LIMIT = 2**30
PACK = 8  # Elements that a thread moves at once.


@functools.cache
def _is_hopper(index: int) -> bool:
    return bool(native.cuda_backend(index, False) == "hopper")


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and _is_hopper(x.get_device()) and not is_portable_forced()


def is_fused(x: Tensor, *weights: Tensor) -> bool:
    """A weight is never copied to make it so."""
    if x.itemsize != 2 or not has_kernels(x):
        return False
    for weight in weights:
        outputs, inputs = weight.shape
        if outputs % PACK or inputs % PACK or not (outputs and inputs and _is_aligned(weight)):
            return False
    return True


def _is_aligned(tensor: Tensor) -> bool:
    if tensor.data_ptr() % ALIGNMENT:
        return False
    if tensor.is_contiguous():
        return True
    width, (*outer, inner) = tensor.shape[-1], tensor.stride()
    return inner == 1 and all(stride % PACK == 0 and width <= stride < _STRIDE_LIMIT for stride in outer)


def aligned(tensor: Tensor | None) -> Tensor | None:
    """Or a copy that is. Its rows are whole packs."""
    return tensor if tensor is None or _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def aligned_rows(tensor: Tensor | None) -> Tensor | None:
    """`aligned`, for a matrix of its rows. The binding reads a contiguous tensor of any rank as that."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0):
        return tensor
    return aligned(as_rows(tensor))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` is slow to find that it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def split(matrix: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Into blocks of rows, with as few calls of PyTorch as can be."""
    return matrix.split_with_sizes(sizes) if len(sizes) > 1 else (matrix,)


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix, which is a view if the tensor is contiguous."""
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def optional_rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_rows(tensor)
