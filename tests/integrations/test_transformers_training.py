"""A patched model under the tools that people train with."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers

from arcweld.integrations.transformers import apply, remove
from harness.models import FUSED_SIZES, PRETRAINED, VOCAB, batch, tiny_model, with_lora
from harness.op_counts import OpCounter
from harness.steps import assert_same, relative_error, train_once


def test_trainer_with_gradient_accumulation(tmp_path, device):
    batches = [batch(seed=seed) for seed in range(3)]
    examples = [{name: tensor[row] for name, tensor in each.items()} for each in batches for row in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=device.type == "cpu",
    )

    def train(model):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        logs = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:3]]
        predictions = torch.from_numpy(trainer.predict(examples).predictions)
        return {"logs": torch.tensor(logs), "predictions": predictions, **model.state_dict()}

    expected, model = train(tiny_model("qwen3")), tiny_model("qwen3")
    apply(model)
    with OpCounter() as counter:
        assert_same(train(model), expected)
    assert counter.calls["linear_cross_entropy"] == len(examples)


@pytest.mark.parametrize("is_applied_first", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "post_attention_layernorm"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
    ids=["layers", "head", "bias", "saved", "experts"],
)
def test_lora(options, is_applied_first, device):
    plain, patched, inputs = tiny_model("qwen3_moe", device), tiny_model("qwen3_moe", device), batch(device)
    if is_applied_first:
        apply(patched)
    plain, patched = with_lora(plain, **options), with_lora(patched, **options)
    if not is_applied_first:
        apply(patched)
    for model in (plain, patched):
        with torch.no_grad():
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter *= 0.7  # So that a saved module differs from its original.
    with OpCounter() as counter:
        actual = train_once(patched, inputs)
    assert_same(actual, train_once(plain, inputs))
    assert counter.calls["linear_cross_entropy"] == 1
    with plain.disable_adapter(), patched.disable_adapter():
        assert relative_error(patched(**inputs).loss, plain(**inputs).loss) < 1e-5


def test_lora_on_the_head_with_dropout_and_merged():
    model = with_lora(tiny_model("llama"), target_modules=["lm_head"], lora_dropout=0.5)
    torch.manual_seed(1)
    expected = train_once(model, batch())
    expected_merged = model.eval()(**batch()).loss
    apply(model, keep_logits=False)
    torch.manual_seed(1)
    assert_same(train_once(model.train(), batch()), expected)
    model.merge_adapter()
    assert relative_error(model(**batch()).loss, expected_merged) < 1e-5


def test_dora_on_the_head_computes_logits():
    plain, patched = tiny_model("llama"), tiny_model("llama")
    apply(patched)
    plain, patched = (with_lora(each, target_modules=["lm_head"], use_dora=True) for each in (plain, patched))
    with pytest.warns(UserWarning, match="the logits to transformers: its head has a variant of LoRA"):
        assert_same(train_once(patched, batch()), train_once(plain, batch()))
    assert apply(patched).skipped == {"": "it computes logits, because its head has a variant of LoRA, such as DoRA"}


def test_a_trainer_stands_for_its_models(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1)
    trainer = transformers.Trainer(tiny_model("llama"), arguments)
    trainer.teacher_model = tiny_model("qwen3")
    trainer.teacher_models = {"maths": tiny_model("qwen2")}
    report, teachers = apply(trainer), ["teacher_model", "teacher_model.maths"]
    assert {"model.norm", *(f"{name}.model.norm" for name in teachers)} <= set(report.replaced["norm"])
    assert report.skipped == dict.fromkeys(["", *teachers], "the trainer computes a loss of its own")
    remove(trainer)
    with OpCounter() as counter:
        train_once(trainer.model, batch())
        train_once(trainer.teacher_model, batch())
    assert not counter.calls


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_label_outside_the_vocabulary_stops_the_run():
    """In a process of its own, since a device assertion ends the CUDA context."""
    script = """
import torch, arcweld
from harness.models import VOCAB
from harness.models import batch
from harness.models import tiny_model
model, tokens = tiny_model("llama", "cuda"), batch("cuda")["input_ids"]
arcweld.integrations.transformers.apply(model)
hidden = model.model(tokens)
model.model.forward = lambda **_: hidden
torch.cuda.set_sync_debug_mode("error")
model(tokens, labels=tokens)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
print("the good step passed", flush=True)
model(tokens, labels=tokens + VOCAB).loss.item()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert "the good step passed" in result.stdout, result.stderr
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_next"])
def test_gradient_checkpointing(family, use_reentrant, device):
    model, inputs = tiny_model(family, device), batch(device)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    expected = train_once(model, inputs)
    report = apply(model)
    with OpCounter() as counter:
        assert_same(train_once(model, inputs), expected)
    assert counter.parts["rotary"] == 4 * len(report.replaced["rotary"])
    assert counter.calls["attention_inputs"] == 2 * counter.calls["attention_inputs_backward"] > 0


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_compiles_to_one_graph(family, device):
    # Inductor takes over a minute to build a model's C++.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    model, inputs = tiny_model(family, device), batch(device) | {"use_cache": False}
    expected = train_once(model, inputs)
    apply(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same(train_once(compiled, inputs), expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert compiled(**inputs).logits is None
    ops = "add_rms_norm", "attention_inputs", "gated_linear", "linear", "linear_cross_entropy"
    assert {f"arcweld::{op}" for op in ops} <= {event.name for event in profile.events()}


def test_a_compiled_layer_that_changes_later():
    torch.compiler.reset()
    plain, patched = (tiny_model("qwen3", use_cache=False, num_hidden_layers=1) for _ in range(2))
    apply(patched)
    patched.model.layers[0].compile(backend="eager")
    assert_same(train_once(patched, batch()), train_once(plain, batch()))
    for model in (plain, patched):
        model.model.layers[0].mlp.act_fn = torch.nn.Mish()
    assert_same(train_once(patched, batch()), train_once(plain, batch()))


@pytest.mark.download
def test_a_pretrained_model(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    layers = {"num_hidden_layers": 6} if device.type == "cpu" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, **layers).to(device)
    tokens = tokenizer("An arc welder joins two pieces of steel by", return_tensors="pt").input_ids.to(device)

    def run():
        text = tokenizer.decode(model.eval().generate(tokens, max_new_tokens=8, do_sample=False)[0])
        return text, train_once(model.train(), {"input_ids": tokens, "labels": tokens})

    def worst_error(results):
        return max(relative_error(results[name], expected) for name, expected in truth.items())

    exact = copy.deepcopy(model).double().train()
    # transformers' own loss would round the logits to fp32.
    exact.loss_function = lambda logits, **_: torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])
    truth = train_once(exact, {"input_ids": tokens, "labels": tokens})
    plain_text, plain = run()
    apply(model)
    patched_text, patched = run()
    assert patched_text == plain_text
    assert worst_error(patched) < 2 * worst_error(plain) < 1e-3


def markov_batches(steps, vocab, seed, shape=(16, 128)):
    """Each token has four possible successors, so the loss can fall from log(vocab) to log(4)."""
    generator = torch.Generator().manual_seed(seed)
    successors = torch.randint(1, vocab, (vocab, 4), generator=generator)
    columns = [torch.randint(1, vocab, (steps, shape[0]), generator=generator)]
    for _ in range(shape[1] - 1):
        columns.append(successors[columns[-1], torch.randint(4, (steps, shape[0]), generator=generator)])
    return torch.stack(columns, -1)


def loss_curve(model, batches, master_dtype):
    """The optimiser updates copies of the weights in `master_dtype`."""
    weights, losses = [each for each in model.parameters() if each.requires_grad], []
    masters = [weight.detach().to(master_dtype, copy=True) for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=1e-3, fused=True)
    for tokens in batches:
        losses.append(train_once(model, {"input_ids": tokens, "labels": tokens})["loss"])
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.to(master_dtype)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
    return torch.stack(losses)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("master_dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32_masters"])
def test_200_steps_in_bf16_stay_as_close_to_fp32_as_without_the_patch(master_dtype):
    """In pure bf16 the rounding of the updates makes most of the gap. With fp32 masters, only the ops' does."""
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
    plain = tiny_model("qwen3", "cuda", **sizes, initializer_range=0.02, use_cache=False).bfloat16()
    truth = assert_curve_is_as_close_to_fp32(plain, markov_batches(200, 4096, seed=0).cuda(), master_dtype)
    assert truth[-1] < truth[0] / 2


@pytest.mark.unsanitized
def test_200_steps_with_lora_stay_as_close_to_fp32_as_without_the_patch(device):
    """PEFT keeps its adapters in fp32."""
    plain = tiny_model("qwen3", device, **FUSED_SIZES, num_hidden_layers=1, use_cache=False).bfloat16()
    plain = with_lora(plain, target_modules="all-linear", r=16, lora_alpha=32, init_lora_weights=True)
    batches = markov_batches(200, VOCAB, seed=0, shape=(4, 16)).to(device)
    truth = assert_curve_is_as_close_to_fp32(plain, batches, torch.float32)
    assert truth[-10:].mean() < truth[0] - 1


def assert_curve_is_as_close_to_fp32(plain, batches, master_dtype):
    """Returns the fp32 curve."""
    apply(patched := copy.deepcopy(plain))
    truth = loss_curve(copy.deepcopy(plain).float(), batches, torch.float32)
    plain_gap, patched_gap = (
        (loss_curve(each, batches, master_dtype) - truth).abs().mean() for each in (plain, patched)
    )
    print(f"fp32 loss {truth[0]:.3f} to {truth[-1]:.3f}; mean gap {plain_gap:.5f} plain, {patched_gap:.5f} patched")
    assert patched_gap < 1.25 * plain_gap
    return truth
