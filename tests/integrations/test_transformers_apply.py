"""What `apply` changes and leaves alone, its options, and what it refuses."""

import copy
import functools
import inspect
import pickle
import weakref
from types import MethodType

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

import arcweld
from arcweld.integrations.transformers import apply
from harness.models import VOCAB, OpCounter, assert_same, batch, relative_error, tiny_model, train_once


def ops_run_by(model):
    with OpCounter() as counter:
        train_once(model, batch())
        model.eval().generate(batch()["input_ids"][:1], max_new_tokens=2, do_sample=False)
    model.train()
    return counter.calls


def assert_refused(model, error, cause):
    classes = [type(module) for module in model.modules()]
    with pytest.raises(error, match=cause):
        apply(model)
    assert [type(module) for module in model.modules()] == classes


def test_other_models_are_untouched():
    model = tiny_model("qwen3_next", output_router_logits=False)
    earlier = type(model)(model.config)
    apply(model)
    later = tiny_model("qwen3_next", output_router_logits=False)
    assert {"rotary", "gated_delta_rule"} <= ops_run_by(model).keys()
    assert not ops_run_by(earlier)
    assert not ops_run_by(later)


def test_a_second_call_changes_only_the_options():
    model = tiny_model("qwen3")
    report, calls = apply(model), ops_run_by(model)
    assert apply(model) == report
    assert ops_run_by(model) == calls
    assert str(report) == "Replaced loss × 1, residual × 2, rotary × 2, norm × 9, activation × 2"
    apply(model, keep_logits=True)
    assert model(**batch()).logits is not None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    model = tiny_model("qwen3_5_text")
    apply(model)
    twin = duplicate(model)
    assert ops_run_by(twin) == ops_run_by(model)
    expected = train_once(model, batch())
    torch.nn.utils.vector_to_parameters(torch.zeros(model.num_parameters()), model.parameters())
    assert_same(train_once(twin, batch()), expected, 0)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_the_saved_files_are_the_same(family, tmp_path):
    def save(name):
        model.save_pretrained(tmp_path / name)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    model = tiny_model(family)
    expected, signature = save("before"), inspect.signature(model.forward)
    apply(model)
    assert save("after") == expected
    assert inspect.signature(model.forward) == signature


def test_a_deleted_model_is_freed_at_once():
    model = tiny_model("llama")
    apply(model)
    train_once(model, batch())
    modules = [weakref.ref(module) for module in model.modules()]
    del model
    assert not any(module() for module in modules)


@pytest.mark.parametrize(
    ("keep_logits", "training", "is_kept"),
    [(None, True, False), (None, False, True), (True, True, True), (False, False, False)],
)
def test_when_logits_are_kept(keep_logits, training, is_kept):
    model, inputs = tiny_model("gemma2").train(training), batch()
    expected, logits = train_once(model, inputs), model(**inputs).logits
    apply(model, keep_logits=keep_logits)
    assert_same(train_once(model, inputs), expected)
    output = model(**inputs)
    assert relative_error(output.logits, logits) < 1e-4 if is_kept else output.logits is None
    assert len(model(**inputs, return_dict=False)) == len(output)
    assert model(inputs["input_ids"]).logits.shape == (3, 12, VOCAB)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"shift_labels": batch(seed=1)["labels"].flatten()},
        {"ignore_index": 0, "labels": batch()["input_ids"]},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, -4:]},
    ],
    ids="+".join,
)
def test_the_losses_arguments(arguments, device):
    model = tiny_model("llama", device)
    inputs = batch(device) | {name: each.to(device) if "labels" in name else each for name, each in arguments.items()}
    expected = train_once(model, inputs)
    apply(model)
    assert_same(train_once(model, inputs), expected)


def test_labels_by_position_and_the_other_outputs():
    model, inputs = tiny_model("mixtral"), batch()
    arguments = inputs["input_ids"], inputs["attention_mask"], None, None, None, inputs["labels"]
    expected = model(*arguments, output_hidden_states=True, use_cache=True)
    apply(model)
    actual = model(*arguments, output_hidden_states=True, use_cache=True)
    assert actual.keys() == expected.keys() - {"logits"}
    for name in ("loss", "aux_loss", "hidden_states", "router_logits"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_without_recomputation_the_logits_are_held():
    model, inputs, held = tiny_model("llama", "cuda", vocab_size=65536).bfloat16(), batch("cuda"), {}
    for recompute in (True, False):
        apply(model, recompute=recompute)
        train_once(model, inputs)
        before = torch.cuda.memory_allocated()
        output = model(**inputs)
        held[recompute] = torch.cuda.memory_allocated() - before
        del output
    assert held[True] < 2 * 36 * 65536 <= held[False]


def test_a_model_without_an_lm_head():
    model, tokens = tiny_model("llama").model, batch()["input_ids"]
    expected = model(tokens).last_hidden_state
    assert "loss" not in apply(model).replaced
    assert relative_error(model(tokens).last_hidden_state, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "post_attention_layernorm"), ("gemma2", "pre_feedforward_layernorm")]
)
def test_a_hook_on_a_norm_still_runs(family, name):
    model = tiny_model(family)
    model.model.layers[0].get_submodule(name).register_forward_hook(lambda _module, _inputs, output: 2 * output)
    expected = train_once(model, batch())
    apply(model)
    assert_same(train_once(model, batch()), expected)


@pytest.mark.parametrize("name", ["model.layers.0.mlp", "model.layers.1.mlp.experts"])
@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.act_fn.register_forward_hook(lambda _module, _inputs, output: 2 * output),
        lambda module: setattr(module, "act_fn", torch.nn.Mish()),
    ],
    ids=["hooked", "swapped"],
)
def test_an_activation_that_changes_after_apply(name, change):
    plain, patched = tiny_model("qwen3_moe"), tiny_model("qwen3_moe")
    apply(patched)
    for model in (plain, patched):
        change(model.get_submodule(name))
    assert_same(train_once(patched, batch()), train_once(plain, batch()))


def test_a_rotation_or_a_gate_of_the_users_own_is_skipped(monkeypatch):
    rotate = modeling_mixtral.apply_rotary_pos_emb
    backwards = functools.wraps(rotate)(lambda q, k, cos, sin: rotate(q, k, cos, -sin))
    monkeypatch.setattr(modeling_mixtral, "apply_rotary_pos_emb", backwards)
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.model.layers[0].mlp.experts._apply_gate = lambda gate_up: torch.mul(*gate_up.chunk(2, -1))
    expected = train_once(model, batch())
    report = apply(model)
    assert_same(train_once(model, batch()), expected)
    assert report.skipped == {
        "model.layers.0.self_attn": "something has replaced apply_rotary_pos_emb",
        "model.layers.0.mlp.experts": "it has an _apply_gate of its own",
    }


def test_a_loss_of_the_users_own_is_not_reported_as_replaced():
    model = tiny_model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    report = apply(model, keep_logits=True)
    assert "loss" not in report.replaced
    assert report.skipped == {"": "it has a loss_function of its own"}


def test_a_hook_that_changes_the_logits_is_refused():
    model = tiny_model("llama")
    apply(model)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits / 2)
    with pytest.raises(ValueError, match="a hook on the model's head changes its output"):
        model(**batch())


def test_weights_that_accelerate_has_offloaded(tmp_path):
    model = tiny_model("llama").eval()
    expected = model(**batch()).loss
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    model = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    apply(model, keep_logits=False)
    assert model.lm_head.weight.is_meta
    with OpCounter() as counter:
        assert relative_error(model(**batch()).loss, expected) < 1e-5
    assert (counter.calls["linear_cross_entropy"], counter.calls["rotary"]) == (1, 4)


def test_what_needs_logits_is_refused_unless_they_are_kept():
    own_loss, own_head = tiny_model("llama"), tiny_model("llama")
    own_loss.loss_function = lambda logits, **_: logits.square().mean()
    own_head.lm_head = torch.nn.Sequential(own_head.lm_head, torch.nn.Tanh())
    for model, cause in ((own_loss, "a loss_function of its own"), (own_head, "Sequential, not a torch.nn.Linear")):
        assert_refused(model, ValueError, f"{cause}: call apply with keep_logits=True")
        expected = train_once(model, batch())
        apply(model, keep_logits=True)
        assert_same(train_once(model, batch()), expected)


def test_other_models_are_refused():
    assert_refused(tiny_model("olmo2"), ValueError, "Olmo2ForCausalLM is in none of the families llama, ")
    assert_refused(tiny_model("llama").double(), TypeError, "embed_tokens.weight is float64")
    assert_refused(torch.nn.Linear(1, 1), TypeError, "one transformers model, but is a Linear with 0")
    assert_refused(torch.nn.ModuleList([tiny_model("llama"), tiny_model("llama")]), TypeError, "ModuleList with 2")
    with pytest.raises(TypeError, match="keep_logits must be a bool or None, but is str"):
        apply(tiny_model("llama"), keep_logits="never")


def test_a_forward_that_something_else_replaced_is_refused(monkeypatch):
    model = tiny_model("llama")
    model.model.norm.forward = MethodType(lambda self, x: x, model.model.norm)
    assert_refused(model, ValueError, r"forward of model\.norm isn't that of transformers' LlamaRMSNorm")
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert_refused(tiny_model("llama"), ValueError, r"forward of model\.layers\.0\.mlp isn't")
    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", arcweld.nn.RMSNorm)
    assert_refused(tiny_model("llama"), ValueError, r"arcweld\.nn has replaced transformers' LlamaRMSNorm")


def test_a_release_with_other_hooks_is_refused_by_its_version(monkeypatch):
    def attention(self, x):
        return self.rotate(x)

    def mlp(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * self.config.multiplier

    model, release = tiny_model("llama"), f"doesn't support transformers {transformers.__version__}: "
    attention.__module__ = mlp.__module__ = modeling_llama.__name__
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", mlp)
    assert_refused(model, RuntimeError, release + "LlamaMLP.forward also uses config")
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", attention)
    assert_refused(model, RuntimeError, release + "LlamaAttention.forward doesn't use apply_rotary_pos_emb")
    monkeypatch.delattr(modeling_llama, "LlamaRMSNorm")
    assert_refused(model, RuntimeError, release + "it has no LlamaRMSNorm")
