"""Each way to a head, under DeepSpeed's ZeRO-3, which leaves a parameter empty except while something needs it."""

import contextlib
import functools
import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from arcweld import integrations
from arcweld.integrations.transformers import apply
from harness.models import batch, tiny_model
from harness.op_counts import OpCounter
from harness.steps import assert_same, loss_from_logps, mean_gradients, own_loss
from harness.trl import restoring_hooks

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


# Qwen3's head is tied to its embeddings, and Phi's has a bias.
@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize("op", ["linear_cross_entropy", "linear_token_stats"])
def test_a_patched_model(rank, family, op):
    expected, model = mean_gradients(tiny_model(family, rank.device), rank), tiny_model(family, rank.device)
    loss_of = own_loss if op == "linear_cross_entropy" else loss_from_logps
    model.gradient_checkpointing_enable()
    apply(model)
    with zero3(rank) as shard:
        engine = shard(model)
        with OpCounter() as counter:
            loss = loss_of(engine, batch(rank.device, rank.index))
        assert_same(sharded_gradients(engine, loss), expected)
    assert counter.calls[op] == 1
    assert counter.calls["rotary"] == 4
    assert counter.calls["gated_activation"] == (2 if family == "qwen3" else 0)


def without_labels_on_the_second_rank(inputs):
    """Every rank must gather as often as the others, whatever its batch."""
    is_first = torch.equal(inputs["input_ids"].cpu(), batch()["input_ids"])
    return inputs if is_first else inputs | {"labels": torch.full_like(inputs["labels"], -100)}


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize("op", ["linear_token_stats", "linear_distill_loss"])
def test_trls_heads(rank, family, op):
    utils, distillation = map(import_module, ("trl.trainer.utils", "trl.trainer.distillation_trainer"))
    teacher = tiny_model("phi", rank.device, hidden_size=64)

    def new_model():
        model = tiny_model(family, rank.device)
        if op == "linear_token_stats":
            utils.add_fused_lm_head(model)
        else:
            model.forward = functools.partial(distil, model)
        return model

    def distil(model, input_ids, labels, **_):
        hidden, head, teacher_head = model.model(input_ids).last_hidden_state, model.lm_head, teacher.lm_head
        with torch.no_grad():
            teacher_hidden = teacher.model(input_ids).last_hidden_state
        heads = hidden, teacher_hidden, head.weight, teacher_head.weight
        return distillation._chunked_divergence_loss(*heads, labels != -100, 0.5, None, head.bias, teacher_head.bias)

    def loss_of(model, inputs):
        return model(**without_labels_on_the_second_rank(inputs), fused_lm_head=True)[0]

    expected, model = mean_gradients(new_model(), rank, loss_of), new_model()
    with restoring_hooks(), zero3(rank) as shard, mock.patch.object(utils, "_use_triton", return_value=True):
        integrations.trl.apply()
        shard(teacher)
        engine = shard(model)
        with OpCounter() as counter:
            loss = loss_of(engine, batch(rank.device, rank.index))
        assert_same(sharded_gradients(engine, loss), expected)
    assert counter.calls[op] == 1
