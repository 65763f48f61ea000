"""Which calls go direct."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _has_storage

from arcweld._dense.adapter_gradients import LARGEST_FUSED_RANK
from arcweld._dense.layers import Linear, Norm
from arcweld._dense.tiers import ALIGNMENT, PACK, has_kernels
from arcweld._library.eager import PLAIN, is_recorded, is_transformed, lacks_memory

Tensors = Sequence[Tensor | None]


def may_go_direct(x: Tensor, dtype: torch.dtype) -> bool:
    return not is_transformed() and dtype.itemsize == 2 and has_kernels(x)


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each is just what its memory holds."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN or tensor.is_neg() or lacks_memory(tensor)):
            return False
    return True


def are_dense(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each is plain, contiguous, aligned and not empty. An empty one has no address."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN or not _has_storage(tensor) or tensor.is_neg() or not tensor.is_contiguous():
            return False
        if not (address := tensor.data_ptr()) or address % ALIGNMENT:
            return False
    return True


def parameters_of(layers: Sequence[Linear], dtype: torch.dtype) -> list[Tensor | None] | None:
    """Each layer's weight, bias, `a` and `b`. None unless the kernels take them, and they are trained alike."""
    parameters: list[Tensor | None] = []
    kinds = set()
    for weight, bias, lora in layers:
        outputs, inputs = weight.shape
        if outputs % PACK or inputs % PACK:
            return None
        if lora is None:
            parameters += weight, bias, None, None
        elif dtype == torch.bfloat16 and lora.a.shape[0] <= LARGEST_FUSED_RANK:
            parameters += weight, bias, lora.a, lora.b
        else:
            return None
        kinds.add((weight.dtype, weight.requires_grad, None if bias is None else (bias.dtype, bias.requires_grad)))
    return parameters if len(kinds) == 1 else None


def keeps_input(parameters: Tensors) -> bool:
    """A weight and an adapter's `a` need it."""
    return _any_requires_grad(*parameters[::2])


def admits(x: Tensor, norm: Norm | None, parameters: Tensors, others: Tensors) -> bool:
    """`parameters` are those of the layers that take `x`. A node must keep an input that it can start again from."""
    entry = x, None if norm is None else norm.weight
    if not are_dense((*entry, *parameters, *others)):
        return False
    if keeps_input(parameters) or (norm is not None and _any_requires_grad(*entry)):
        return True
    return not is_recorded(*entry, *parameters, *others)
