"""Next-token statistics of any causal LM, patched or not."""

import contextlib
import dataclasses
import difflib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.generic import TransformersKwargs

import arcweld
from arcweld.integrations._hosts import stop_at_bad_labels
from arcweld.integrations._transformers.guards import warn_of_fallback
from arcweld.integrations._transformers.head import Operands, Results, call_with_forward, head_obstacle, run_in_head
from arcweld.integrations._transformers.logit_stats import stats_of_logits
from arcweld.integrations._transformers.logits import DeferredLogits, DeferringHead

_IGNORED = -100
_FIELDS = tuple(field.name for field in dataclasses.fields(arcweld.TokenStats))


def next_tokens(labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Padding is neither predicted nor predicts, and no document predicts the next."""
    target = labels[:, 1:]
    if attention_mask is not None:
        is_real = attention_mask.to(labels.device, torch.bool)
        target = target.where(is_real[:, 1:] & is_real[:, :-1], _IGNORED)
    if position_ids is not None:
        positions = position_ids.to(labels.device)
        # An image's tokens have several positions each, which needn't grow.
        is_first = (positions[..., 1:] == 0).all(0) if positions.ndim == 3 else positions.diff() <= 0
        target = target.masked_fill(is_first, _IGNORED)
    return target


def lists_for(name: str, lists: Tensor, target: Tensor, tokens: torch.Size) -> Tensor:
    """A list of ids for each target, from one for each target or for each of the `tokens`."""
    if lists.shape[:-1] not in (target.shape, tokens):
        shapes = " or ".join(dict.fromkeys(f"[{rows}, {columns}, K]" for rows, columns in (target.shape, tokens)))
        raise ValueError(f"token_logps: {name} must have shape {shapes}, but has shape {list(lists.shape)}")
    return lists[:, lists.shape[1] - target.shape[1] :]


def require_spelling(model: nn.Module, keywords: Iterable[str], own: Iterable[str]) -> None:
    """A model passes any keyword on, for its attention function to take or ignore, so only a near miss is refused."""
    known = {*own, *TransformersKwargs.__annotations__, *inspect.signature(type(model).forward).parameters}
    for keyword in set(keywords) - known:
        if near := difflib.get_close_matches(keyword, known, n=1, cutoff=0.8):
            raise TypeError(f"token_logps: neither it nor the model takes {keyword!r}. Did you mean {near[0]!r}?")


def score(
    wrapped: nn.Module, model: Any, inputs: dict[str, Any], target: Tensor, recompute: bool | None, **options: Any
) -> arcweld.TokenStats:
    """Calls `wrapped`, while the `model` in it returns the statistics. So the wrappers' hooks see all of the work."""
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"token_logps: model must be a causal LM with a head, but is a {type(model).__name__}")
    own_forward, stand_in, columns = model.forward, DeferringHead(head), target.shape[1]

    def checked_fields(stats: arcweld.TokenStats, vocab: int) -> Results:
        stop_at_bad_labels(target, vocab, _IGNORED)
        return tuple(getattr(stats, name) for name in _FIELDS)

    def options_on(device: torch.device) -> dict[str, Any]:
        return {name: each.to(device) if isinstance(each, Tensor) else each for name, each in options.items()}

    def forward(*args: Any, **kwargs: Any) -> Results:
        if cause := head_obstacle(head):
            warn_of_fallback("the logits", cause)
        with contextlib.nullcontext() if cause else stand_in.inside(model):
            logits = own_forward(*args, **kwargs).logits
        if (shape := logits.shape[:-1]) != (expected := inputs["input_ids"].shape):
            raise ValueError(f"token_logps: the model gives logits for {list(shape)} tokens, not {list(expected)}")

        def op(operands: Operands) -> Results:
            hidden, weight, bias = operands
            settings = logits.options() | options_on(hidden.device) | {"recompute": recompute}
            labels = target.to(hidden.device)
            stats = arcweld.linear_token_stats(hidden[:, :columns], weight, labels, bias, **settings)
            return checked_fields(stats, len(weight))

        if isinstance(logits, DeferredLogits) and logits.value is None:
            dtype = stand_in.autocast_dtype
            with torch.autocast(logits.device.type, dtype, enabled=dtype is not None):
                return run_in_head(head, logits.hidden, op)
        stats = stats_of_logits(logits[:, :columns, :], target.to(logits.device), **options_on(logits.device))
        return checked_fields(stats, logits.shape[-1])

    inputs = {"use_cache": False, **inputs, "return_dict": True}
    results = call_with_forward(lambda: wrapped(**inputs), model, "forward", forward)
    return arcweld.TokenStats(**dict(zip(_FIELDS, results, strict=True)))
