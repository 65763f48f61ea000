"""Next-token statistics of any causal LM, patched or not."""

from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.head import Operands, head_obstacle, run_in_head
from arcweld.integrations._transformers.logits import DeferredLogits, DeferringHead
from arcweld.integrations._transformers.patching import shadowed

_IGNORED = -100


def next_tokens(labels: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Padding is neither predicted nor predicts."""
    if attention_mask is None:
        return labels[:, 1:]
    is_real = attention_mask.to(labels.device, torch.bool)
    return labels[:, 1:].where(is_real[:, 1:] & is_real[:, :-1], _IGNORED)


def score(
    wrapped: nn.Module, model: Any, inputs: dict[str, Any], target: Tensor, options: dict[str, Any]
) -> arcweld.TokenStats:
    """Calls `wrapped`, while the `model` in it returns the statistics. So the wrappers' hooks see all of the work."""
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"token_logps: model must be a causal LM with a head, but is a {type(model).__name__}")
    if obstacle := head_obstacle(head):
        raise ValueError(f"token_logps: can't score with this {type(model).__name__}, because {obstacle}")
    owner, _, name = next(path for path, module in model.named_modules() if module is head).rpartition(".")
    own_forward, stand_in = model.forward, DeferringHead(head)

    def forward(*args: Any, **kwargs: Any) -> arcweld.TokenStats:
        logits = own_forward(*args, **kwargs).logits
        if not isinstance(logits, DeferredLogits):
            raise ValueError(f"token_logps: a {type(model).__name__} computes its logits without calling its head")
        if (shape := logits.hidden.shape[:-1]) != (expected := inputs["input_ids"].shape):
            raise ValueError(f"token_logps: the model gives logits for {list(shape)} tokens, not {list(expected)}")

        def op(operands: Operands) -> arcweld.TokenStats:
            hidden, weight, bias = operands
            settings = logits.options() | options
            return arcweld.linear_token_stats(hidden[:, :-1], weight, target.to(hidden.device), bias, **settings)

        dtype = stand_in.autocast_dtype
        with torch.autocast(logits.hidden.device.type, dtype, enabled=dtype is not None):
            return run_in_head(head, logits.hidden, op)

    with shadowed(model, "forward", forward), shadowed(model.get_submodule(owner), name, stand_in):
        stats: arcweld.TokenStats = wrapped(**{"use_cache": False, **inputs, "return_dict": True})
    return stats
