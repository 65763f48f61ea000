"""A patched model's blocks on the dense ops, bare and under LoRA."""

import contextlib
import copy
import pickle
import re
import warnings
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import arcweld
from arcweld.integrations.transformers import apply
from harness.models import FUSED_SIZES, batch, tiny_model, with_lora
from harness.steps import assert_bf16_is_as_close_to_fp32, assert_same, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("error:Arcweld leaves")

LORA = {"target_modules": "all-linear"}
OPS = "attention_inputs", "linear", "mlp", "rms_norm", "add_rms_norm", "rotary", "gated_activation"
WHOLE = "attention_inputs+norm+rotation linear+residual mlp+norm+residual"
WITH_HEAD_NORMS = WHOLE.replace("+rotation", "+q_norm+k_norm+rotation")
SANDWICH = "linear rms_norm add_rms_norm mlp rms_norm"
# The last layer's calls.
LAYERS = {
    "llama": WHOLE,
    "qwen2": WHOLE,
    "phi3": WHOLE,
    "glm": WHOLE,
    "qwen2_5_vl": WHOLE,
    "qwen3": WITH_HEAD_NORMS,
    "gemma3_text": f"attention_inputs+norm+q_norm+k_norm+rotation {SANDWICH}",
    "glm4": f"attention_inputs+norm+rotation {SANDWICH}",
    "granite": "attention_inputs+norm+rotation linear add_rms_norm mlp",
    "cohere": "attention_inputs+rotation linear mlp",
    "qwen3_moe": "attention_inputs+norm+q_norm+k_norm+rotation linear add_rms_norm",
    "gpt_oss": "attention_inputs+norm+rotation linear add_rms_norm",
    "glm4_moe": "attention_inputs+norm+q_norm+k_norm+rotation linear add_rms_norm mlp",
    "smollm3": WHOLE.replace("+rotation", ""),
    "olmo2": "attention_inputs rms_norm rms_norm rotary rotary linear rms_norm mlp rms_norm",
    "phi": "attention_inputs rotary rotary linear linear linear",
}


@contextlib.contextmanager
def calls_in_last_layer(model):
    """Notes each public op's name, and what it was given to fuse. It changes nothing that the ops could see."""
    calls = []

    def spy(name):
        op = getattr(arcweld, name)

        def call(*args, **options):
            fused = [each for each in ("norm", "q_norm", "k_norm", "residual") if options.get(each) is not None]
            calls.append("+".join([name, *fused, *["rotation"] * (name == "attention_inputs" and args[4].numel() > 0)]))
            return op(*args, **options)

        return mock.patch.object(arcweld, name, call)

    seen, layer = [], model.get_decoder().layers[-1]
    with contextlib.ExitStack() as stack:
        for name in OPS:
            stack.enter_context(spy(name))
        stack.enter_context(layer.register_forward_pre_hook(lambda *_: calls.clear()))
        stack.enter_context(layer.register_forward_hook(lambda *_: seen.append(" ".join(calls))))
        yield seen


def assert_step(patched, plain, expected_calls, inputs=None):
    inputs = batch(plain.device) if inputs is None else inputs
    torch.manual_seed(1)
    expected = train_once(plain, inputs)
    torch.manual_seed(1)
    with calls_in_last_layer(patched) as seen:
        assert_same(train_once(patched, inputs), expected)
    assert seen == [expected_calls]


def twins(family="qwen3", device="cpu", is_applied_first=True, **lora):
    plain, patched = tiny_model(family, device), tiny_model(family, device)
    if is_applied_first:
        apply(patched)
    if lora:
        plain, patched = with_lora(plain, **lora), with_lora(patched, **lora)
    if not is_applied_first:
        apply(patched)
    return patched, plain


def linear_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and ".layers." in name]


@pytest.mark.parametrize("has_lora", [False, True], ids=["bare", "lora"])
@pytest.mark.parametrize("family", LAYERS)
def test_each_family_fuses_what_fits(family, has_lora):
    names = linear_names(tiny_model(family))
    assert_step(*twins(family, **{"target_modules": names} if has_lora else {}), LAYERS[family])


@pytest.mark.parametrize("family", ["qwen3", "phi3", "deepseek_v3", "qwen3_5_text", "phi"])
def test_the_report_names_each_layer_of_the_blocks(family):
    model = tiny_model(family)
    # DeepSeek calls this one from another method.
    names = {name for name in linear_names(model) if not name.endswith("kv_b_proj")}
    assert set(apply(model).replaced["linear"]) == names


@pytest.mark.parametrize("mode", ["bf16", "autocast", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "qwen2", "gemma3_text", "phi3", "glm4", "cohere", "olmo2"])
def test_sizes_that_run_fused_are_as_close_to_fp32_as_they_were(family, mode, device):
    model = tiny_model(family, device, **FUSED_SIZES)
    model = with_lora(model, **LORA) if mode == "lora" else model
    assert_bf16_is_as_close_to_fp32(model, batch(device), autocast=mode != "bf16")


@pytest.mark.parametrize("has_lora", [False, True], ids=["bare", "lora"])
def test_a_layer_makes_no_other_pass_over_memory(has_lora):
    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "aten" and not op.is_view and not re.search("scaled_dot_product|empty", op.name()):
                passes.append(op.name())
            return op(*args, **kwargs or {})

    model, passes = tiny_model("qwen3").bfloat16(), []
    apply(model)
    decoder = (with_lora(model, **LORA) if has_lora else model).get_decoder()
    x = torch.randn(2, 5, 32, dtype=torch.bfloat16, requires_grad=True)
    tables = decoder.rotary_emb(x, torch.arange(5)[None])
    with torch.autocast("cpu", enabled=has_lora), Passes():
        decoder.layers[0](x, position_embeddings=tables)
    assert passes == []


@pytest.mark.parametrize("is_applied_first", [True, False])
def test_adapters_that_are_disabled_merged_and_unloaded(is_applied_first):
    patched, plain = twins(is_applied_first=is_applied_first, **LORA)
    assert_step(patched, plain, WITH_HEAD_NORMS)

    def assert_scores_match():
        with torch.no_grad(), calls_in_last_layer(patched) as seen:
            assert relative_error(patched(**batch()).loss, plain(**batch()).loss) < 1e-5
        assert seen == [WITH_HEAD_NORMS]

    for is_merged in (False, True):
        if is_merged:
            patched.merge_adapter(), plain.merge_adapter()
            assert_scores_match()
        with patched.disable_adapter(), plain.disable_adapter():
            assert_scores_match()
        assert_step(patched, plain, WITH_HEAD_NORMS)
    patched, plain = (each.merge_and_unload().requires_grad_() for each in (patched, plain))
    assert_step(patched, plain, WITH_HEAD_NORMS)


# With dropout, an adapter's second product adds to its layer's.
_APART = "linear linear linear+residual"
WITH_DROPOUT = (
    f"rms_norm {_APART} rms_norm {_APART} rms_norm {_APART} rotary rotary {_APART} add_rms_norm "
    f"{_APART} {_APART} gated_activation {_APART}"
)


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    ("options", "calls"),
    [
        (
            {"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"up_proj": 5}, "use_rslora": True},
            WITH_HEAD_NORMS,
        ),
        ({"lora_bias": True}, WITH_HEAD_NORMS),
        ({"lora_dropout": 0.3}, WITH_DROPOUT),
        ({"lora_dropout": 0.3, "lora_bias": True}, WITH_DROPOUT),
    ],
    ids=["some", "bias", "dropout", "both"],
)
@pytest.mark.parametrize("count", [1, 2])
def test_options_of_lora_with_one_active_adapter_or_two(options, calls, count, device):
    models = twins(device=device, **LORA | options)
    for model in models if count == 2 else ():
        torch.manual_seed(2)
        model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **LORA | options))
        model.base_model.set_adapter(["other", "default"])
    assert_step(*models, calls.replace(_APART, "linear" + " linear linear+residual" * count))
    assert_step(*(model.eval() for model in models), WITH_HEAD_NORMS, batch(device) | {"use_cache": False})


def test_dora_costs_only_its_own_block():
    models = twins(target_modules=["up_proj"], use_dora=True)
    calls = "attention_inputs+norm+q_norm+k_norm+rotation linear add_rms_norm linear gated_activation linear"
    with pytest.warns(UserWarning, match="a linear layer to transformers: it has a variant of LoRA"):
        assert_step(*models, calls)
    # What the report has said isn't a warning too.
    assert apply(models[0]).skipped == {
        f"model.layers.{index}.mlp.up_proj": "it has a variant of LoRA, such as DoRA" for index in range(2)
    }
    assert_step(*models, calls)


def test_adapters_that_are_chosen_for_each_sequence():
    patched, plain = (model.eval() for model in twins(**LORA))
    inputs = {"input_ids": batch()["input_ids"], "adapter_names": ["default", "__base__", "default"]}
    with pytest.warns(UserWarning, match="a linear layer to transformers: it, or a layer inside it, is hooked"):
        assert relative_error(patched(**inputs).logits, plain(**inputs).logits) < 1e-4
    assert_step(patched, plain, WITH_HEAD_NORMS)


class Rounded(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 8).round() / 8)


class Packed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is nn.functional.linear:
                return function(args[0], (args[1] * 8).round() / 8)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", ["module", "tensor"])
def test_a_quantised_layer_under_an_adapter_is_called(kind):
    patched, plain = twins(is_applied_first=False, **LORA)
    for model in (patched, plain):
        layer = model.get_decoder().layers[1].self_attn.o_proj.base_layer
        if kind == "module":
            layer.__class__ = Rounded
        else:
            layer._parameters["weight"] = layer.weight.as_subclass(Packed)
    assert list(apply(patched).skipped) == ["model.layers.1.self_attn.o_proj"]
    assert_step(patched, plain, "attention_inputs+norm+q_norm+k_norm+rotation add_rms_norm mlp+residual")


_ATTENTION, _MLP = WITH_HEAD_NORMS.split()[0], "linear+residual mlp+norm+residual"
_ALONE = f"rms_norm {_ATTENTION.replace('+norm', '')}"


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("", WITH_HEAD_NORMS),
        ("input_layernorm", f"{_ALONE} linear add_rms_norm mlp+residual"),
        ("self_attn", f"{_ALONE} linear add_rms_norm mlp+residual"),
        ("self_attn.q_norm", f"attention_inputs+norm rms_norm rms_norm rotary rotary {_MLP}"),
        ("self_attn.v_proj", "rms_norm linear rms_norm linear rms_norm rotary rotary linear add_rms_norm mlp+residual"),
        ("self_attn.o_proj", f"{_ATTENTION} add_rms_norm mlp+residual"),
        ("post_attention_layernorm", f"{_ATTENTION} linear rms_norm mlp+residual"),
        ("mlp", f"{_ATTENTION} linear add_rms_norm mlp"),
        ("mlp.act_fn", f"{_ATTENTION} linear add_rms_norm linear linear linear"),
        ("mlp.down_proj", f"{_ATTENTION} linear add_rms_norm linear linear gated_activation"),
    ],
)
def test_a_hook_sees_what_it_would_have_and_gets_the_next_fastest_path(name, calls):
    models, seen = twins(), []
    for model in models:
        module = model.model.layers[1].get_submodule(name)
        module.register_forward_hook(lambda _, *arguments: seen.append(arguments), with_kwargs=True)
    with warnings.catch_warnings(action="ignore"):
        assert_step(*models, calls)
    tensors = [[each for each in torch.utils._pytree.tree_leaves(call) if torch.is_tensor(each)] for call in seen]
    torch.testing.assert_close(*tensors, atol=1e-4, rtol=1e-4)
    assert seen[0][1].keys() == seen[1][1].keys()


def test_recording_outputs_costs_no_fusion():
    patched, plain = twins()
    inputs = batch() | {"output_hidden_states": True, "output_attentions": True}
    for model in (patched, plain):
        model.set_attn_implementation("eager")
    assert_step(patched, plain, WITH_HEAD_NORMS, inputs)
    for name in ("hidden_states", "attentions"):
        torch.testing.assert_close(patched(**inputs)[name], plain(**inputs)[name], atol=1e-4, rtol=1e-4)


def test_dropout_on_the_branches_keeps_their_sums_apart():
    plain, patched = (tiny_model("phi3", resid_pdrop=0.3) for _ in range(2))
    apply(patched)
    assert_step(patched, plain, "attention_inputs+norm+rotation linear add_rms_norm mlp")
    assert_step(patched.eval(), plain.eval(), WHOLE)


def test_a_setting_of_attention_that_changes():
    models = twins("glm4_moe")
    for model in models:
        model.model.layers[1].self_attn.use_qk_norm = False
    assert_step(*models, "attention_inputs+norm rotary rotary linear add_rms_norm mlp")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_with_adapters_is_as_fused(duplicate):
    patched, plain = twins(**LORA)
    assert_step(duplicate(patched), plain, WITH_HEAD_NORMS)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_adapters_under_checkpointing(use_reentrant, device):
    patched, plain = twins(device=device, **LORA)
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    patched.enable_input_require_grads()
    assert_same(train_once(patched, batch(device)), train_once(plain, batch(device)))


def test_adapters_with_a_cache(device):
    patched, plain = (model.eval() for model in twins(device=device, **LORA))
    options = {"input_ids": batch(device)["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
    with calls_in_last_layer(patched) as seen:
        assert torch.equal(patched.generate(**options), plain.generate(**options))
    assert seen == [WITH_HEAD_NORMS] * 3


def test_a_compiled_layer_with_adapters():
    torch.compiler.reset()
    patched, plain = twins(**LORA)
    inputs = batch() | {"use_cache": False}
    patched.get_decoder().layers[1].compile(fullgraph=True, backend="aot_eager")
    assert_same(train_once(patched, inputs), train_once(plain, inputs))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_policy_and_its_reference_give_equal_bits(family, dropout, device):
    reference = tiny_model(family, device, **FUSED_SIZES).bfloat16()
    reference.set_attn_implementation("eager")  # SDPA may choose its kernel by whether gradients are on.
    apply(reference)
    policy = with_lora(copy.deepcopy(reference), init_lora_weights=True, lora_dropout=dropout, **LORA)
    tokens = batch(device)["input_ids"]
    with torch.autocast(device.type, torch.bfloat16):
        expected = policy(tokens, output_hidden_states=True).logits
        with torch.no_grad():
            assert torch.equal(policy(tokens).logits, expected)
            with policy.disable_adapter():
                assert torch.equal(policy(tokens).logits, expected)
            assert torch.equal(policy.eval()(tokens).logits, reference(tokens).logits)
            assert dropout or torch.equal(reference(tokens).logits, expected)
