"""The ways to run a step. Each is a context that takes the model, and gives the function from a batch to its loss."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import arcweld
from arcweld.bench._peers import EXPERT_TILE_ROWS, chunk_mem_const, expert_tiles, gpu_peer
from arcweld.bench._suite import Variant

Loss = Callable[[Tensor, Tensor], Tensor]


def loss_of(model: Any, **options: Any) -> Loss:
    return lambda tokens, labels: model(input_ids=tokens, labels=labels, **options).loss


@contextmanager
def plain(model: Any) -> Iterator[Loss]:
    yield loss_of(model)


@contextmanager
def with_arcweld(model: Any, **options: Any) -> Iterator[Loss]:
    arcweld.integrations.transformers.apply(model, **options)
    yield loss_of(model)


@contextmanager
def compiled(model: Any, mode: str | None = None) -> Iterator[Loss]:
    """Each decoder layer, which all share one graph, and the head with its loss."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(mode=mode, dynamic=False)
    head, loss_function = model.get_output_embeddings(), model.loss_function
    softcap = getattr(model.config, "final_logit_softcapping", None)

    @torch.compile(mode=mode, dynamic=False)
    def head_loss(hidden: Tensor, labels: Tensor) -> Any:
        logits = head(hidden)
        return loss_function(softcap * (logits / softcap).tanh() if softcap else logits, labels, logits.shape[-1])

    try:
        yield lambda tokens, labels: head_loss(model.base_model(input_ids=tokens).last_hidden_state, labels)
    finally:
        torch.compiler.reset()


@contextmanager
def with_liger(model: Any) -> Iterator[Loss]:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if (patch := MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)) is None:
        raise NotImplementedError(f"Liger has no patch for {model.config.model_type}")
    # Liger also replaces names in the model's source file, which the next variant must find as they were.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        patch(model=model)
        yield loss_of(model)


@contextmanager
def with_tuned_liger(model: Any) -> Iterator[Loss]:
    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        bound = chunk_mem_const(tokens.numel(), model.get_output_embeddings().weight)
        return loss_of(model, chunk_mem_const=bound)(tokens, labels)

    with with_liger(model), expert_tiles(EXPERT_TILE_ROWS):
        yield loss


_liger = partial(gpu_peer, requires="liger_kernel.transformers.monkey_patch")

VARIANTS = (
    Variant("arcweld", with_arcweld),
    Variant("arcweld-keep", partial(with_arcweld, recompute=False)),
    Variant("compile", compiled, compile=True, peer=True),
    _liger("liger", with_liger),
    _liger("liger-tuned", with_tuned_liger),
    Variant("plain", plain, peer=True),
)
