"""What `apply` changes and leaves alone, its options, and what it skips."""

import copy
import inspect
import pickle
import pickletools
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

from arcweld._head import ops
from arcweld.integrations.transformers import apply, remove
from harness.models import VOCAB, batch, tiny_model
from harness.op_counts import OpCounter
from harness.steps import assert_same, relative_error, train_once


def ops_run_by(model):
    with OpCounter() as counter:
        train_once(model, batch())
        model.eval().generate(batch()["input_ids"][:1], max_new_tokens=2, do_sample=False)
    model.train()
    return counter.calls


def test_other_models_are_untouched():
    model = tiny_model("qwen3_next", output_router_logits=False)
    earlier = type(model)(model.config)
    apply(model)
    later = tiny_model("qwen3_next", output_router_logits=False)
    assert {"attention_inputs", "rotary", "gated_delta_rule"} <= ops_run_by(model).keys()
    assert not ops_run_by(earlier)
    assert not ops_run_by(later)


def test_a_second_call_changes_only_the_options():
    model = tiny_model("qwen3")
    report, calls = apply(model), ops_run_by(model)
    assert apply(model) == report
    assert ops_run_by(model) == calls
    assert str(report) == "Replaced loss × 1, residual × 2, rotary × 2, linear × 14, norm × 9, activation × 2"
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
@pytest.mark.unsanitized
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


@pytest.mark.parametrize(("length", "chunks"), [(85, [255]), (86, [256, 2]), (200, [512, 88])])
def test_a_frozen_head_holds_about_half_of_the_logits(length, chunks, device):
    model = tiny_model("llama", device)
    model.lm_head.requires_grad_(False)
    tokens = torch.randint(VOCAB, (3, length), device=device)
    expected = train_once(model, {"input_ids": tokens, "labels": tokens})
    apply(model)
    with mock.patch.object(ops, "call_native", wraps=ops.call_native) as native:
        assert_same(train_once(model, {"input_ids": tokens, "labels": tokens}), expected)
    assert [len(args["kept_logits"]) for (_, args), _ in native.call_args_list] == chunks


def test_a_model_without_an_lm_head():
    model, tokens = tiny_model("llama").model, batch()["input_ids"]
    expected = model(tokens).last_hidden_state
    assert "loss" not in apply(model).replaced
    assert relative_error(model(tokens).last_hidden_state, expected) < 1e-4


def test_a_loss_of_the_users_own_is_not_reported_as_replaced():
    model = tiny_model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    report = apply(model, keep_logits=True)
    assert "loss" not in report.replaced
    assert report.skipped == {"": "it has a loss_function of its own"}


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
    assert (counter.calls["linear_cross_entropy"], counter.parts["rotary"]) == (1, 4)


def test_a_head_that_is_not_linear_computes_logits():
    model = tiny_model("llama")
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    expected = train_once(model, batch())
    assert str(apply(model)).endswith(
        "the loss: it computes logits, because its head, a Sequential, doesn't run the forward of torch.nn.Linear"
    )
    assert_same(train_once(model, batch()), expected)
    assert "loss" in apply(model, keep_logits=True).replaced
    assert_same(train_once(model, batch()), expected)


def test_kept_logits_that_go_to_pytorchs_loss_are_not_counted():
    model = tiny_model("bart", d_model=32, decoder_layers=1, decoder_ffn_dim=8, is_encoder_decoder=False)
    assert apply(model).replaced == {"loss": ("",)}
    with pytest.raises(ValueError, match="doesn't pass them to loss_function"):
        apply(model, keep_logits=True)


def test_an_unknown_class_costs_that_class_alone():
    class OtherNorm(torch.nn.Module):
        def forward(self, x):
            return x.tanh()

    model = tiny_model("llama")
    model.model.layers[0].post_attention_layernorm = OtherNorm()
    expected = train_once(model, batch())
    report = apply(model)
    assert_same(train_once(model, batch()), expected)
    assert report.skipped.keys() == {"model.layers.0", "model.layers.0.post_attention_layernorm"}
    assert str(report).startswith(
        "Replaced loss × 1, rotary × 2, linear × 14, activation × 2, norm × 4, residual × 1\n"
    )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_no_other_tensor_takes_the_logits_index(family):
    model, inputs = tiny_model(family), batch() | {"output_hidden_states": True, "use_cache": False}
    expected = model(**inputs)
    index = list(expected).index("logits")
    apply(model)
    output = model(**inputs)
    assert isinstance(output, type(expected))
    # DDP and Accelerate rebuild an output from its items.
    copies = tree_map(torch.detach, output), type(output)(dict(output)), model(**inputs, return_dict=False)
    for each in (output, *copies, pickle.loads(pickle.dumps(copies[0]))):
        assert each[index] is None
        torch.testing.assert_close(each[index + 1], expected.hidden_states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
@pytest.mark.parametrize("keep_logits", [False, True])
def test_the_mean_over_no_tokens_is_zero(count, keep_logits, device):
    model, inputs = tiny_model("llama", device), batch(device)
    inputs["labels"].fill_(-100)
    apply(model, keep_logits=keep_logits)
    assert not any(each.any() for each in train_once(model, inputs | {"num_items_in_batch": count}).values())


def test_the_class_of_a_patched_model_makes_plain_ones(tmp_path):
    model = tiny_model("llama")
    expected = train_once(model, batch())
    apply(model)
    model.save_pretrained(tmp_path)
    assert not ops_run_by(type(model)(model.config))
    loaded = type(model).from_pretrained(tmp_path).train()
    assert_same(train_once(loaded, batch()), expected, 0)
    assert apply(loaded) == apply(model)
    assert ops_run_by(loaded) == ops_run_by(model)


def test_remove_gives_the_plain_model_back():
    def state():
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    model = tiny_model("qwen3_next", output_router_logits=False)
    expected, before = train_once(model, batch()), state()
    for _ in range(2):
        remove(model)
        apply(model, keep_logits=False)
    remove(model)
    assert state() == before
    assert_same(train_once(model, batch()), expected, 0)


def test_a_pickle_names_one_public_function():
    model = tiny_model("qwen3_next")
    apply(model)
    names = {name for op, name, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if "arcweld" in name} == {"arcweld.integrations.transformers restore_module"}


def test_apply_leaves_the_seed_alone():
    model = tiny_model("qwen3_next")
    state = torch.get_rng_state()
    apply(model)
    assert torch.equal(torch.get_rng_state(), state)


def test_only_a_call_that_can_replace_nothing_raises():
    model = tiny_model("llama").double()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"(?s)no part that Arcweld can run.*it has float64 parameters"):
        apply(model)
    assert [type(module) for module in model.modules()] == classes
    with pytest.raises(TypeError, match="one transformers model, but is a Linear with 0"):
        apply(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="ModuleList with 2"):
        apply(torch.nn.ModuleList([tiny_model("llama"), tiny_model("llama")]))
    with pytest.raises(TypeError, match="keep_logits must be a bool or None, but is str"):
        apply(tiny_model("llama"), keep_logits="never")


def test_a_patched_model_in_float64_runs_transformers_code():
    plain, patched = tiny_model("qwen3"), tiny_model("qwen3")
    apply(patched)
    with pytest.warns(UserWarning, match="in float64"):
        assert_same(train_once(patched.double(), batch()), train_once(plain.double(), batch()), 1e-6)
