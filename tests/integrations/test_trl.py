"""`arcweld.integrations.trl`, against the installed TRL."""

import math
import re
from importlib import import_module, metadata
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import arcweld
from arcweld import integrations
from harness.calls import relative_error
from harness.models import VOCAB, OpCounter, assert_same, tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Their heads have a bias, a logit scale and a soft cap.
FAMILIES = ["phi", "cohere", "gemma2"]

pytestmark = pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL")


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def utils(monkeypatch):
    """The module that holds TRL's hook, which is put back after the test."""
    module = import_module("trl.trainer.utils")
    monkeypatch.setattr(module, "_ChunkedLogProbFunction", module._ChunkedLogProbFunction)
    return module


@pytest.fixture
def calls(monkeypatch):
    """The hidden states of each call to Arcweld's op."""
    seen, op = [], integrations.trl.linear_token_stats

    def spy(hidden, *arguments, **options):
        seen.append(hidden)
        return op(hidden, *arguments, **options)

    monkeypatch.setattr(integrations.trl, "linear_token_stats", spy)
    return seen


def fused_model(utils, model, outputs=("log_probs", "entropy"), **options):
    """The model with TRL's head, and its inputs. The second row's labels are the likeliest tokens."""
    utils.add_fused_lm_head(model, temperature=0.7, outputs=outputs, **options)
    tokens = torch.randint(VOCAB, (2, 9), device=model.device)
    labels = tokens.clone()
    with torch.no_grad():
        labels[1, 1:] = model(tokens).logits[1, :-1].argmax(-1)
    labels[0, :4] = -100
    return model, {"input_ids": tokens, "labels": labels}


def results_of(model, inputs):
    output = model(**inputs, fused_lm_head=True)
    loss = output.loss if output.entropy is None else output.loss - 0.1 * output.entropy.mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    results = {**output, "gradients": torch.cat([gradient.flatten() for gradient in gradients])}
    return {name: value.detach() for name, value in results.items()}


def assert_apply_changes_nothing(model, inputs, tolerance=1e-5):
    own = results_of(model, inputs)
    integrations.trl.apply()
    ours = results_of(model, inputs)
    assert ours.keys() == own.keys()
    for name, value in own.items():
        assert (ours[name].shape, ours[name].dtype) == (value.shape, value.dtype), name
        assert relative_error(ours[name], value.double()) <= tolerance, name
    return ours


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("outputs", [("log_probs",), ("log_probs", "entropy", "is_top1", "mean_logits")])
def test_agrees_with_trls_own_head(device, utils, calls, family, outputs):
    results = assert_apply_changes_nothing(*fused_model(utils, tiny_model(family, device), outputs))
    assert len(calls) == 1
    assert "is_top1" not in outputs or results["is_top1"][1].all()


@pytest.mark.parametrize("cast_lm_head_to_fp32", [False, True])
def test_follows_autocast_and_an_fp32_head(device, utils, calls, cast_lm_head_to_fp32):
    model = tiny_model("phi", device).to(torch.bfloat16 if cast_lm_head_to_fp32 else torch.float32)
    model, inputs = fused_model(utils, model, cast_lm_head_to_fp32=cast_lm_head_to_fp32)
    with torch.autocast(device.type, torch.bfloat16):
        # TRL rounds its logits to bf16 under autocast, and Arcweld doesn't.
        assert_apply_changes_nothing(model, inputs, tolerance=2 * torch.finfo(torch.bfloat16).eps)
    assert len(calls) == 1


def test_follows_the_transformers_integration(device, utils, calls):
    own = results_of(*fused_model(utils, tiny_model("qwen3", device)))
    model = tiny_model("qwen3", device)
    integrations.transformers.apply(model)
    integrations.trl.apply()
    assert_same(results_of(*fused_model(utils, model)), own)
    assert len(calls) == 1


def test_no_rows_give_a_differentiable_zero(device, utils, calls, monkeypatch):
    # As on a GPU, TRL then drops the masked tokens before the head.
    monkeypatch.setattr(utils, "_use_triton", lambda _: True)
    model, inputs = fused_model(utils, tiny_model("phi", device))
    inputs["labels"].fill_(-100)
    integrations.trl.apply()
    results = results_of(model, inputs)
    assert [hidden.shape for hidden in calls] == [(0, 32)]
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("need", ["support_ids", "score_ids", "DeepSpeed ZeRO-3"])
def test_what_the_op_lacks_goes_to_trl_with_a_warning(utils, calls, need):
    model, inputs = fused_model(utils, tiny_model("phi"), ("log_probs",))
    if need.endswith("ids"):
        inputs[need] = torch.stack([inputs["labels"], (inputs["labels"] + 1) % VOCAB], -1).clamp(min=0)
    if need == "DeepSpeed ZeRO-3":
        model.lm_head.weight.ds_status = None
    with pytest.warns(UserWarning, match=f"TRL's own kernel, because of {need}$"):
        assert_apply_changes_nothing(model, inputs, tolerance=0)
    assert not calls


def test_applying_twice_is_applying_once(utils):
    integrations.trl.apply()
    original = utils._ChunkedLogProbFunction.original
    integrations.trl.apply()
    assert utils._ChunkedLogProbFunction.original is original


def test_recompute_reaches_the_op(utils):
    integrations.trl.apply(recompute=False)
    with mock.patch.object(integrations.trl, "linear_token_stats", wraps=arcweld.linear_token_stats) as op:
        results_of(*fused_model(utils, tiny_model("phi")))
    assert op.call_args.kwargs["recompute"] is False


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sum_of_squared_probabilities(device, utils, family):
    assert_apply_changes_nothing(*fused_model(utils, tiny_model(family, device), ("log_probs", "log_sum_sq_probs")))


def word_tokenizer():
    words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB)}, "2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def first_step(method, order, folder):
    """The first log of a trainer that loads its own reference, in bf16. `order` says when each call is made."""
    import trl
    from datasets import Dataset

    tiny_model("qwen3").save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    options = {"output_dir": folder, "use_cpu": True, "bf16": False, "max_steps": 1, "logging_steps": 1}
    options |= {"per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    rows, arguments = {"prompt": ["3 4 5 ", "6 7 8 "]}, {}
    if method == "DPO":
        rows |= {"chosen": ["9 10 11 12 "] * 2, "rejected": ["13 14 15 "] * 2}
    else:
        options |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
        arguments = {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]}
    arguments |= {"args": getattr(trl, f"{method}Config")(**options), "train_dataset": Dataset.from_dict(rows)}

    for step in order.split():
        if step == "trainer":
            trainer = getattr(trl, f"{method}Trainer")(model, processing_class=word_tokenizer(), **arguments)
        elif step == "trl":
            integrations.trl.apply()
        else:
            getattr(integrations.transformers, step)(model)
    with OpCounter() as counter:
        trainer.train()
    assert (counter.calls["linear_token_stats"] > 0) == ("trl" in order)
    assert (counter.calls["rotary"] > 0) == ("apply" in order and "remove" not in order)
    return trainer.state.log_history[0]


@pytest.mark.parametrize(
    "order", ["trl trainer", "apply trainer", "trl apply trainer", "trainer apply trl", "apply trainer trl remove"]
)
def test_dpo_starts_with_a_policy_that_equals_its_reference(utils, order, tmp_path):
    log = first_step("DPO", order, tmp_path)
    assert (log["rewards/chosen"], log["rewards/rejected"]) == (0, 0)
    assert log["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_grpo_starts_with_no_divergence(utils, tmp_path):
    assert first_step("GRPO", "apply trl trainer", tmp_path)["kl"] == 0


def test_a_trainer_that_loaded_its_own_model(tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tiny_model("qwen3").save_pretrained(tmp_path)
    config = SFTConfig(
        tmp_path, use_cpu=True, bf16=False, report_to="none", dataset_kwargs={"skip_prepare_dataset": True}
    )
    rows = Dataset.from_dict({"input_ids": [[3, 4, 5]], "labels": [[3, 4, 5]]})
    trainer = SFTTrainer(str(tmp_path), config, train_dataset=rows, processing_class=word_tokenizer())
    assert integrations.transformers.apply(trainer.model).skipped == {"": "something has replaced its forward"}
    assert "norm" in integrations.transformers.apply(trainer).replaced


class OtherFunction:
    @staticmethod
    def forward(ctx, hidden, weight): ...


@pytest.mark.parametrize(("hook", "cause"), [(None, "can't be loaded"), (OtherFunction, "but takes (hidden, weight)")])
def test_an_unknown_hook_is_refused_with_the_version(utils, monkeypatch, hook, cause):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", hook)
    with pytest.raises(RuntimeError, match=f"trl {re.escape(metadata.version('trl'))}: .*{re.escape(cause)}"):
        integrations.trl.apply()
    assert utils._ChunkedLogProbFunction is hook


def train_with_grpo(folder):
    """The log of each step. Each batch gets two updates, so the second one's ratios aren't 1."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def length_reward(completions, **_):
        return [float(len(completion)) for completion in completions]

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        max_steps=4,
        num_iterations=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        temperature=0.8,
        beta=0.04,
        optim="sgd",
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": ["An arc welder is", "To join two steel plates,"]})
    trainer = GRPOTrainer(MODEL, length_reward, config, prompts)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.download
def test_grpo_trainer_trains_as_it_did(utils, calls, monkeypatch, tmp_path):
    own = train_with_grpo(tmp_path)
    assert not calls
    monkeypatch.setattr(utils._ChunkedLogProbFunction, "apply", lambda *_: pytest.fail("TRL's kernel was called"))
    integrations.trl.apply()
    ours = train_with_grpo(tmp_path)

    assert sum(hidden.requires_grad for hidden in calls) == len(ours) == 4
    for name in ("loss", "grad_norm", "entropy", "kl"):
        assert [step[name] for step in ours] == pytest.approx([step[name] for step in own], rel=1e-4, abs=1e-5), name
    assert all(step["grad_norm"] > 0.1 for step in ours)
    assert all(abs(step["loss"]) > 1e-3 for step in ours[1::2])
