"""Each of TRL's trainers, with `trl.apply` and without."""

import math
import sys
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from arcweld import integrations
from harness.models import PRETRAINED, VOCAB, tiny_model
from harness.op_counts import OpCounter, spy_on
from harness.steps import gradients
from harness.trl import ascii_tokenizer, restoring_hooks

pytestmark = [
    pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL"),
    pytest.mark.filterwarnings("error:Arcweld leaves"),
]

SETTINGS = {"use_cpu": True, "bf16": False, "optim": "sgd", "logging_steps": 1, "save_strategy": "no"}
SETTINGS |= {"report_to": "none", "disable_tqdm": True, "per_device_train_batch_size": 4}
PROMPTS = ["1+2=", "tin ", "steel: ", "a"]
ANSWERS = ["three", "can", "Fe", "rc"]
CHATS = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)
]
SAMPLING = {"num_generations": 2, "max_completion_length": 4}
# Each trainer's package, columns, and what it needs beside its defaults to be small.
TRAINERS = {
    "SFT": ("trl", {"prompt": PROMPTS, "completion": ANSWERS}, {}),
    "DPO": ("trl", {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]}, {}),
    "KTO": ("trl", {"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False] * 2}, {}),
    "GRPO": ("trl", {"prompt": PROMPTS}, SAMPLING),
    "RLOO": ("trl", {"prompt": PROMPTS}, SAMPLING),
    "Distillation": ("trl", {"prompt": PROMPTS}, {"max_completion_length": 4}),
    "GKD": ("trl.experimental.gkd", {"messages": CHATS}, {"max_new_tokens": 4}),
    "GOLD": ("trl.experimental.gold", {"messages": CHATS}, {"max_completion_length": 4}),
}
OPS = {"Distillation": "linear_distill_loss", "GKD": "distill_loss", "GOLD": "distill_loss"}


@pytest.fixture(autouse=True)
def hooks():
    # Each run starts with a collection, which takes as long as the run.
    with restoring_hooks(), mock.patch("gc.collect"):
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Trainers load their reference from the policy's folder."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model("qwen3").save_pretrained(folder)
    return folder


def reward(completion_ids, **_):
    return [float(sum(ids) % 97) for ids in completion_ids]


def make_trainer(method, model, folder, dataset=None, **options):
    from datasets import Dataset

    package, rows, needs = TRAINERS[method]
    config = resolve_name(f"{package}:{method}Config")(str(folder), **SETTINGS | needs | options)
    arguments = {"args": config, "processing_class": ascii_tokenizer()}
    arguments["train_dataset"] = dataset or Dataset.from_dict(rows)
    if needs is SAMPLING:
        arguments["reward_funcs"] = reward
    if method in OPS:
        arguments["teacher_model"] = tiny_model("gemma2", hidden_size=48)
    return resolve_name(f"{package}:{method}Trainer")(model, **arguments)


def logs_of(trainer):
    """Every figure of every step, but for times."""
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [
        {name: value for name, value in step.items() if "time" not in name and "second" not in name} for step in steps
    ]


def assert_trains_as_it_did(train, op):
    """Returns the logs, and the op's calls."""
    with spy_on(op) as spy:
        own = train()
        assert not spy.called
        integrations.trl.apply()
        kernels = "chunked_logprob.ChunkedLogProbFunction", "chunked_divergence.ChunkedDivergenceFunction"
        with (
            mock.patch(f"trl.kernels.{kernels[0]}.apply", side_effect=AssertionError),
            mock.patch(f"trl.kernels.{kernels[1]}.apply", side_effect=AssertionError),
        ):
            ours = train()
    assert sum(call.args[0].requires_grad for call in spy.call_args_list) == len(ours) > 0
    assert ours == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in own]
    assert all(step["grad_norm"] > 1e-2 for step in ours)
    return ours, spy.call_args_list


@pytest.mark.parametrize("method", TRAINERS)
def test_under_its_default_settings(method, saved, tmp_path):
    def train():
        return logs_of(make_trainer(method, str(saved), tmp_path, max_steps=2, learning_rate=0.05))

    assert_trains_as_it_did(train, OPS.get(method, "linear_token_stats"))


def test_grpo_with_a_sampling_mask(saved, tmp_path):
    def train():
        trainer = make_trainer("GRPO", str(saved), tmp_path, max_steps=2, learning_rate=0.05, beta=0.1)
        generate = trainer._generate_single_turn

        def generate_as_vllm_would(*args, **kwargs):
            completions, log_probs, _ = generate(*args, **kwargs)
            sets = [
                [[(token + 7 * step) % VOCAB for step in range(1 + token % 4)] for token in each]
                for each in completions
            ]
            return completions, log_probs, sets

        trainer._generate_single_turn = generate_as_vllm_would
        return logs_of(trainer)

    (first, second), calls = assert_trains_as_it_did(train, "linear_token_stats")
    assert first["kl"] == 0 < second["kl"]
    assert all("support" in call.kwargs for call in calls)


def rollout(group, has_mask):
    """Three tokens of prompt and four of answer. The sampler also reports an id that its mask left out."""
    generator = np.random.default_rng(group)
    ids = np.stack([generator.choice(VOCAB, 4, replace=False) for _ in range(7)])
    is_answer, log_probs = np.arange(7) >= 3, np.log([[0.3, 0.3, 0.3] if has_mask else [1 / VOCAB] * 3] * 7)
    return {
        "input_ids": ids[:, 0],
        "completion_mask": is_answer.astype(np.int64),
        "old_log_probs": log_probs[:, 0],
        "sampling_mask": ids[is_answer & has_mask, :3].flatten(),
        "sampling_mask_counts": 3 * (is_answer & has_mask),
        "sampler_ids": ids,
        "sampler_log_probs": np.pad(log_probs, ((0, 0), (0, 1)), constant_values=-math.inf),
        "advantage": group - 0.4,
        "group_id": group,
        "metrics": {},
    }


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_loss_of_async_grpo(has_mask, tmp_path):
    """The trainer itself needs a vLLM server."""
    module = import_module("trl.trainer.async_grpo_trainer")
    row, config = module.TreeRow(), module.AsyncGRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    for group in range(2):
        row.add(rollout(group, has_mask))
    inputs = module.DataCollatorForRollout(0)([[row]])

    def train():
        model, metrics = tiny_model("qwen3", initializer_range=0.05), defaultdict(list)
        module.add_fused_lm_head(model, temperature=0.9, outputs=("log_probs", "entropy"))
        accelerator = mock.Mock(num_processes=1, reduce=lambda x, **_: x, gather=lambda x: x)
        trainer = mock.MagicMock(args=config, accelerator=accelerator, aux_loss_enabled=False)
        trainer.configure_mock(epsilon_low=0.2, epsilon_high=0.2, _metrics={"train": metrics})
        loss = module.AsyncGRPOTrainer.compute_loss(trainer, model, inputs)
        loss.backward()
        norm = torch.nn.utils.get_total_norm(gradients(model).values())
        return [{"loss": loss.item(), "grad_norm": norm.item()} | {name: value for name, (value,) in metrics.items()}]

    _, (call,) = assert_trains_as_it_did(train, "linear_token_stats")
    assert call.kwargs["ids"] is not None
    assert ("support" in call.kwargs) == has_mask


@pytest.mark.download
def test_grpo_on_a_pretrained_model(tmp_path):
    """Its first layers and its head. Each batch gets two updates, so the second one's ratios aren't 1."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    options = {"max_steps": 4, "num_iterations": 2, "num_generations": 4, "max_completion_length": 6}
    options |= {"temperature": 0.8, "beta": 0.04, "learning_rate": 1e-3}
    options |= {"model_init_kwargs": {"dtype": torch.float32, "num_hidden_layers": 2}}
    prompts = Dataset.from_dict({"prompt": ["An arc welder is", "To join two steel plates,"]})

    def train():
        return logs_of(GRPOTrainer(PRETRAINED, reward, GRPOConfig(tmp_path, **SETTINGS | options), prompts))

    logs, _ = assert_trains_as_it_did(train, "linear_token_stats")
    assert len(logs) == 4
    assert all(step["grad_norm"] > 0.1 for step in logs)
    assert all(abs(step["loss"]) > 1e-3 for step in logs[1::2])


def first_step(method, order, saved, folder, **options):
    """The first log of a trainer that loads its own reference, in bf16. `order` says when each call is made."""
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16)
    for step in order.split():
        if step == "trainer":
            trainer = make_trainer(method, model, folder, max_steps=1, **options)
        elif step == "trl":
            integrations.trl.apply()
        else:
            getattr(integrations.transformers, step)(model)
    with spy_on("linear_token_stats") as head, spy_on("attention_inputs") as layers:
        (log,) = logs_of(trainer)
    assert head.called == ("trl" in order)
    assert layers.called == ("apply" in order and "remove" not in order)
    return log


@pytest.mark.parametrize(
    "order", ["trl trainer", "apply trainer", "trl apply trainer", "trainer apply trl", "apply trainer trl remove"]
)
def test_dpo_starts_with_a_policy_that_equals_its_reference(order, saved, tmp_path):
    log = first_step("DPO", order, saved, tmp_path)
    assert (log["rewards/chosen"], log["rewards/rejected"]) == (0, 0)
    assert log["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("method", "name"), [("GRPO", "kl"), ("RLOO", "kl"), ("KTO", "rewards/chosen")], ids=["GRPO", "RLOO", "KTO"]
)
def test_the_others_start_with_no_divergence(method, name, saved, tmp_path):
    assert first_step(method, "apply trl trainer", saved, tmp_path, beta=0.1)[name] == 0


@pytest.mark.parametrize(
    ("method", "order"), [("DPO", "trainer apply"), ("KTO", "trainer trl"), ("DPO", "apply trl trainer remove")]
)
def test_precomputed_log_probs_follow_a_later_call(method, order, saved, tmp_path):
    assert first_step(method, order, saved, tmp_path, precompute_ref_log_probs=True)["rewards/chosen"] == 0


def test_log_probs_that_other_code_has_cached_are_not_used(saved, tmp_path):
    from datasets import Dataset, load_from_disk

    Dataset.from_dict(TRAINERS["DPO"][1]).save_to_disk(tmp_path / "rows")
    for order in "trainer", "trl apply trainer":
        options = {"dataset": load_from_disk(tmp_path / "rows"), "precompute_ref_log_probs": True}
        assert first_step("DPO", order, saved, tmp_path, **options)["rewards/chosen"] == 0


def imported_again(name, call, monkeypatch):
    """The module as it is if it is first imported after `call`."""
    package, _, child = name.rpartition(".")
    monkeypatch.delattr(sys.modules[package], child)
    monkeypatch.delitem(sys.modules, name)
    call()
    return import_module(name)


def test_a_reference_follows_a_policy_that_was_patched_before_trl_was_imported(monkeypatch):
    policy = tiny_model("llama")
    module = imported_again("trl.trainer.base_trainer", lambda: integrations.transformers.apply(policy), monkeypatch)
    trainer = object.__new__(module._BaseTrainer)
    trainer.model, trainer.ref_model = policy, tiny_model("llama")
    with OpCounter() as counter:
        trainer.ref_model(torch.tensor([[3, 4]]))
    assert counter.parts["rotary"] == 4


def test_a_trainer_that_is_imported_after_apply(monkeypatch):
    module = imported_again("trl.experimental.gkd.gkd_trainer", integrations.trl.apply, monkeypatch)
    with spy_on("distill_loss") as op:
        module.GKDTrainer.generalized_jsd_loss(*torch.randn(2, 3, 5))
    assert op.called


def test_apply_to_a_trainer_that_loaded_its_own_model(saved, tmp_path):
    trainer = make_trainer("SFT", str(saved), tmp_path)
    assert integrations.transformers.apply(trainer.model).skipped == {"": "something has replaced its forward"}
    assert "norm" in integrations.transformers.apply(trainer).replaced


def test_apply_to_a_distillation_trainer_reaches_its_teacher(saved, tmp_path):
    report = integrations.transformers.apply(make_trainer("Distillation", str(saved), tmp_path))
    assert {"model.norm", "teacher_model.model.norm"} <= set(report.replaced["norm"])
