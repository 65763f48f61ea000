"""Each way to a head, under DeepSpeed's ZeRO-3, which leaves a parameter empty except while something needs it."""

import contextlib
import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from arcweld.integrations.transformers import apply, token_logps
from harness.models import OpCounter, assert_same, batch, gradients, tiny_model

pytestmark = [pytest.mark.ranks(2), pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")]

CONFIG = {
    "train_micro_batch_size_per_gpu": 3,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
        "reduce_bucket_size": 100_000,
    },
}


@contextlib.contextmanager
def zero3(rank):
    """Gives a function that shards a model."""
    with mock.patch.dict(os.environ, DS_ACCELERATOR=rank.device.type, LOCAL_RANK="0"):
        deepspeed = import_module("deepspeed")
        # It would compile its own collectives.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        announcement = HfDeepSpeedConfig(CONFIG)

        def shard(model):
            return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=CONFIG)[0]

        yield shard
        del announcement


def sharded_gradients(engine, loss):
    assert engine.module.lm_head.weight.numel() == 0
    engine.backward(loss)
    whole = import_module("deepspeed.utils").safe_get_full_grad
    return {name: whole(parameter) for name, parameter in engine.module.named_parameters()}


def mean_gradients(model, loss_of, rank):
    for index in range(rank.count):
        (loss_of(model, batch(rank.device, index)) / rank.count).backward()
    return gradients(model)


def own_loss(model, inputs):
    return model(**inputs).loss


def from_logps(model, inputs):
    return -token_logps(model, **inputs).logp.sum() / (inputs["labels"][:, 1:] != -100).sum()


# Qwen3's head is tied to its embeddings, and Phi's has a bias.
@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize("op", ["linear_cross_entropy", "linear_token_stats"])
def test_a_patched_model(rank, family, op):
    expected, model = mean_gradients(tiny_model(family, rank.device), own_loss, rank), tiny_model(family, rank.device)
    model.gradient_checkpointing_enable()
    apply(model)
    with zero3(rank) as shard:
        engine = shard(model)
        with OpCounter() as counter:
            loss = (own_loss if op == "linear_cross_entropy" else from_logps)(engine, batch(rank.device, rank.index))
        assert_same(sharded_gradients(engine, loss), expected)
    assert counter.calls[op] == 1
    assert counter.calls["rotary"] == 4
    assert counter.calls["gated_activation"] == (2 if family == "qwen3" else 0)
