"""Whether backward may write over a tensor that forward saved."""

import torch
from torch import Tensor

from arcweld._dense.tiers import ALIGNMENT
from arcweld._library import Args, Op
from arcweld._library.eager import is_plain_call, lacks_memory


def is_spent(args: Args, name: str, backward: Op) -> bool:
    """Nothing will read `args[name]` after this call, which won't reach the dispatcher: no op there returns an input.

    It is one that the caller never saw. A hook that packs saved tensors did, and may still hold its memory.
    """
    if not is_plain_call(args, backward.declared) or torch.is_grad_enabled():
        return False
    tensor: Tensor = args[name]
    if torch._C._autograd._get_current_graph_task_keep_graph() or lacks_memory(args["grad_out"]):
        return False
    if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
        return False
    storage = tensor.untyped_storage()
    users: int = torch._C._storage_Use_Count(storage._cdata)
    return users == len((tensor, storage))
