"""Whether backward may write over a tensor that forward saved."""

import torch
from torch import Tensor

from arcweld._dense.tiers import ALIGNMENT


def is_spent(tensor: Tensor) -> bool:
    """Whether nothing will read it after this node.

    It is one that the caller never saw. A hook that packs saved tensors did, and may still hold its memory.
    That shows only if it requires a gradient: otherwise autograd hands on the hook's very tensor.
    """
    if torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph():
        return False
    if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
        return False
    storage = tensor.untyped_storage()
    users: int = torch._C._storage_Use_Count(storage._cdata)
    return users == len((tensor, storage))
