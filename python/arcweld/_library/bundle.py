"""Takes many saved tensors through checkpointing as one, since its hooks cost as much as a launch for each.

Those hooks drop what forward saves, and give backward the memory of what the recomputation saved in its place. So
tensors that hang on an empty one's storage are dropped and found again with it. Other hooks may copy: they get none.
"""

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks

from arcweld._library.declaration import Args


def is_checkpointed() -> bool:
    """It holds in both passes, or in neither."""
    hooks = _top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def bundle(tensors: Args) -> Tensor:
    """They keep their history, so none may be a result that has a gradient."""
    carrier = torch.empty(0, device="cpu")
    carrier.untyped_storage()._arcweld_bundle = tensors  # type: ignore[attr-defined]
    return carrier


def unbundle(carrier: Tensor) -> Args:
    return carrier.untyped_storage()._arcweld_bundle  # type: ignore[attr-defined, no-any-return]
