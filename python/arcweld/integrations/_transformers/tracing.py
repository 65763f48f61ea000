"""Finds what a causal LM does round its head, by running its `forward` with neither a backbone nor a head."""

from typing import Any

import torch
from torch import Tensor, nn

from arcweld.integrations._transformers.guards import probing
from arcweld.integrations._transformers.head import shadowed
from arcweld.integrations._transformers.logits import DeferredLogits, DeferringHead
from arcweld.integrations._transformers.source import Forward


class _Output:
    """Has the hidden states, and None for anything else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _name: str) -> None:
        return None


class _Backbone:
    def __init__(self, backbone: nn.Module, hidden: Tensor) -> None:
        self._backbone, self._hidden = backbone, hidden

    def __call__(self, *_args: Any, **_kwargs: Any) -> _Output:
        return _Output(self._hidden.clone())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backbone, name)


def trace_head(model: Any, forward: Forward) -> dict[str, Any]:
    """The `logit_scale` and `softcap` between `model.model` and the logits. Raises if there is anything else.

    It reads no weight, so they may be sharded or absent.
    """
    head = model.lm_head
    error = ValueError(f"a {type(model).__name__}'s logits aren't just a scaled and soft-capped product with its head")
    with probing() as generator:
        # Values that a cast to the head's dtype keeps.
        hidden = torch.randint(-99, 99, (1, 1, head.in_features), generator=generator).float()
        try:
            with shadowed(model, "model", _Backbone(model.model, hidden)), DeferringHead(head).inside(model):
                logits = forward(model, input_ids=torch.zeros(1, 1, dtype=torch.int64), return_dict=True).logits
        except Exception as cause:
            raise error from cause
    if not isinstance(logits, DeferredLogits) or not torch.equal(logits.hidden.float(), hidden):
        raise error
    return logits.options()
