"""Whatever else changes a model, before `apply` or after, it does what it would have done unpatched."""

import copy
import functools
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from accelerate import hooks
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only
from transformers.loss import loss_utils
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_moe import modeling_qwen3_moe

from arcweld.integrations.transformers import apply, remove
from harness.models import batch, tiny_model, with_lora
from harness.op_counts import OpCounter
from harness.steps import assert_same, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("ignore:Arcweld leaves", "ignore:Full backward hook", "ignore:For backward")


def bent(value):
    """Scales the first tensor unevenly, so that no norm undoes it and a table's halves differ."""
    if isinstance(value, tuple):
        return bent(value[0]), *value[1:]
    return value * torch.linspace(0.5, 1.5, value.shape[-1])


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: bent(function(*args, **kwargs)))


def forward_hook(module, _parent):
    return module.register_forward_hook(lambda _module, _args, output: bent(output))


def hook_that_writes(module, _parent):
    def write(_module, _args, output):
        first = output[0] if isinstance(output, tuple) else output
        first[..., :3] *= 2

    return module.register_forward_hook(write)


def pre_hook(module, _parent):
    def change(_module, args, kwargs):
        if "hidden_states" in kwargs:
            return args, kwargs | {"hidden_states": bent(kwargs["hidden_states"])}
        if "position_ids" in kwargs and "position_embeddings" not in kwargs:
            return args, kwargs | {"position_ids": 2 * kwargs["position_ids"]}
        return bent(args), kwargs

    return module.register_forward_pre_hook(change, with_kwargs=True)


def backward_hook(module, _parent):
    return module.register_full_backward_pre_hook(lambda _module, gradients: bent(gradients))


def global_hook(module, _parent):
    return register_module_forward_hook(lambda each, _args, output: bent(output) if each is module else None)


@contextmanager
def instance_forward(module, _parent):
    forward, module.forward = module.forward, wrapped(module.forward)
    yield
    module.forward = forward


def class_forward(module, _parent):
    cls = next(each for each in reversed(type(module).__mro__) if each.__name__ == type(module).__name__)
    return mock.patch.object(cls, "forward", wrapped(cls.forward))


def forward_of_its_type(module, _parent):
    return mock.patch.object(type(module), "forward", wrapped(type(module).forward))


def class_call(module, _parent):
    return mock.patch.object(type(module), "__call__", wrapped(type(module).__call__))


@contextmanager
def accelerate_hook(module, _parent):
    hook = hooks.ModelHook()
    hook.post_forward = lambda _module, output: bent(output)
    hooks.add_hook_to_module(module, hook)
    yield
    hooks.remove_hook_from_module(module)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

    def forward(self, *args, **kwargs):
        return bent(self.inner(*args, **kwargs))


def wrapper_module(module, parent):
    name = next(name for name, child in parent.named_children() if child is module)
    return mock.patch.dict(parent._modules, {name: Wrapper(module)})


@contextmanager
def parametrization(module, _parent):
    name = next(name for name, _ in module.named_parameters(recurse=False))
    parameters = list(module._parameters)
    parametrize.register_parametrization(module, name, nn.Tanh())
    yield
    parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    module._parameters = {name: module._parameters[name] for name in parameters}


LAYER, HEAD = "model.layers.0", "lm_head"
WITH_WEIGHTS = [
    f"{LAYER}.input_layernorm",
    f"{LAYER}.post_attention_layernorm",
    f"{LAYER}.self_attn.k_proj",
    f"{LAYER}.self_attn.q_norm",
    f"{LAYER}.self_attn.o_proj",
    f"{LAYER}.mlp.up_proj",
    f"{LAYER}.mlp.down_proj",
    "model.layers.1.mlp.experts",
    HEAD,
]
PARTS = [*WITH_WEIGHTS, LAYER, f"{LAYER}.self_attn", f"{LAYER}.mlp", f"{LAYER}.mlp.act_fn"]
PARTS += ["model.layers.1.mlp.experts.act_fn", "model.rotary_emb"]
PEFT = {
    "lora": {"target_modules": ["o_proj", HEAD]},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": [HEAD]},
    "blocks": {"target_modules": ["k_proj", "o_proj", "model.layers.0.mlp.down_proj"]},
}
HEADS = {
    "lora": ["", ".base_layer", ".lora_A.default", ".lora_B.default"],
    "saved": ["", ".modules_to_save.default"],
}
KINDS = [forward_hook, pre_hook, backward_hook, global_hook, instance_forward, class_forward, accelerate_hook]
KINDS += [hook_that_writes, forward_of_its_type, class_call, wrapper_module]
CASES = [(kind, "bare", name) for kind in KINDS for name in PARTS]
CASES += [
    (kind, head, f"base_model.model.{HEAD}{name}") for kind in KINDS[:7] for head in HEADS for name in HEADS[head]
]
ADAPTED = "base_model.model.model.layers.1.self_attn.k_proj"
CASES += [(kind, "blocks", ADAPTED + name) for kind in KINDS[:7] for name in (*HEADS["lora"], ".lora_dropout.default")]
CASES += [(parametrization, "blocks", ADAPTED + name) for name in (".base_layer", ".lora_B.default")]
CASES += [
    (forward_hook, "blocks", f"base_model.model.{LAYER}.{name}.lora_B.default")
    for name in ("self_attn.o_proj", "mlp.down_proj")
]
CASES += [(parametrization, "bare", name) for name in WITH_WEIGHTS]
CASES.remove((backward_hook, "bare", "model.rotary_emb"))


@functools.cache
def prototype(head):
    model = tiny_model("qwen3_moe", use_cache=False, output_router_logits=False)
    model = model if head == "bare" else with_lora(model, **PEFT[head])
    return model, train_once(copy.deepcopy(model), batch())


def counted_step(model):
    with OpCounter() as counter:
        return train_once(model, batch()), counter.calls


def sizes(results):
    return torch.stack([each.norm() for each in results.values()]).sort().values


def assert_like_unpatched(head, interfere):
    """With `interfere(model)` entered before `apply` and after it, and once it has been left again."""
    original, undisturbed = prototype(head)
    plain, before, after = (copy.deepcopy(original) for _ in range(3))
    with interfere(plain):
        expected = train_once(plain, batch())
    assert relative_error(sizes(expected), sizes(undisturbed)) > 1e-3

    with interfere(before):
        apply(before)
        assert_same(train_once(before, batch()), expected)
    assert_same(train_once(before, batch()), undisturbed)

    apply(after)
    with interfere(after):
        assert_same(train_once(after, batch()), expected)
    results, calls = counted_step(after)
    assert_same(results, undisturbed)
    ops = "linear_cross_entropy", "attention_inputs", "linear", "gated_linear", "add_rms_norm", "moe_mlp", "rotary"
    assert [calls[op] for op in ops] == [1, 2, 2, 1, 1, 1, 0]


@pytest.mark.parametrize(("kind", "head", "name"), CASES)
def test_a_change_to_a_module(kind, head, name):
    def interfere(model):
        return kind(model.get_submodule(name), model.get_submodule(name.rpartition(".")[0]))

    assert_like_unpatched(head, interfere)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_qwen3_moe, "rotate_half"),
        (modeling_qwen3_moe, "apply_rotary_pos_emb"),
        (modeling_qwen3_moe.Qwen3MoeExperts, "_apply_gate"),
        (nn.functional, "linear"),
    ],
)
def test_a_function_that_is_replaced(owner, name):
    assert_like_unpatched("bare", lambda _: mock.patch.object(owner, name, wrapped(getattr(owner, name))))


@pytest.mark.parametrize(("owner", "name"), [(loss_utils, "fixed_cross_entropy"), (nn.functional, "cross_entropy")])
def test_a_loss_that_is_replaced_gets_real_logits(owner, name):
    function = getattr(owner, name)

    def doubled(logits, *args, **kwargs):
        assert isinstance(logits, torch.Tensor)
        return 2 * function(logits, *args, **kwargs)

    assert_like_unpatched("bare", lambda _: mock.patch.object(owner, name, doubled))


def test_a_criterion_that_is_replaced_gets_real_logits(monkeypatch):
    class Criterion(nn.CrossEntropyLoss):
        def forward(self, logits, labels):
            return super().forward(logits, labels) * (1 + torch.is_tensor(logits))

    model = tiny_model("bart", d_model=32, decoder_layers=1, decoder_ffn_dim=8, is_encoder_decoder=False, dropout=0)
    expected = model(**batch()).loss
    apply(model)
    monkeypatch.setattr(sys.modules[type(model).__module__], "CrossEntropyLoss", Criterion)
    assert relative_error(model(**batch()).loss, 2 * expected) < 1e-5


@pytest.mark.parametrize("family", ["olmo", "nemotron"])
def test_a_layer_norm_that_is_replaced(family, monkeypatch):
    plain, patched = tiny_model(family), tiny_model(family)
    apply(patched)
    monkeypatch.setattr(nn.functional, "layer_norm", wrapped(nn.functional.layer_norm))
    assert_same(train_once(patched, batch()), train_once(plain, batch()))


@pytest.mark.parametrize("head", HEADS)
def test_a_hook_on_the_head_that_peft_then_wraps(head):
    def build(is_patched):
        model = tiny_model("llama")
        model.lm_head.register_forward_hook(lambda _module, _args, logits: logits / 4)
        if is_patched:
            apply(model)
        return with_lora(model, **PEFT[head])

    assert_same(train_once(build(True), batch()), train_once(build(False), batch()))


def test_a_method_or_a_setting_of_a_norm_that_changes():
    plain, patched = tiny_model("gemma4_text"), tiny_model("gemma4_text")
    apply(patched)
    for model in (plain, patched):
        layer = model.model.layers[0]
        layer.input_layernorm._norm = layer.pre_feedforward_layernorm._norm = torch.tanh
        layer.self_attn.q_norm.with_scale = False
    assert_same(train_once(patched, batch()), train_once(plain, batch()))


def test_tables_that_need_a_gradient():
    plain, patched = tiny_model("llama"), tiny_model("llama")
    apply(patched)
    for model in (plain, patched):
        tables = model.model.rotary_emb
        # Its own forward may turn gradients off.
        tables.gain = nn.Parameter(torch.tensor(0.9))
        tables.register_forward_hook(lambda module, _args, output: tuple(module.gain * each for each in output))
    assert_same(train_once(patched, batch()), train_once(plain, batch()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tables_whose_halves_differ_without_autograd(mode):
    plain, patched, tokens = tiny_model("llama"), tiny_model("llama"), batch()["input_ids"]
    apply(patched)
    with mode(), hook_that_writes(plain.model.rotary_emb, None), hook_that_writes(patched.model.rotary_emb, None):
        assert relative_error(patched(tokens).logits, plain(tokens).logits) < 1e-4
    plain.model.rotary_emb.attention_scaling = patched.model.rotary_emb.attention_scaling = bent(torch.ones(16))
    with mode():
        assert relative_error(patched(tokens).logits, plain(tokens).logits) < 1e-4


@pytest.mark.parametrize(
    "name", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "l2norm", "causal_conv1d_fn"]
)
@pytest.mark.parametrize("is_applied_first", [True, False])
def test_a_function_of_the_delta_rule_that_is_replaced(name, is_applied_first, monkeypatch):
    """TRL does this to keep the rollouts of one tree apart."""

    def logits_of(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.eval().generate(batch()["input_ids"][:1], **options).logits)

    plain, patched = tiny_model("qwen3_5_text"), tiny_model("qwen3_5_text")
    undisturbed = logits_of(plain)
    if is_applied_first:
        apply(patched)
    monkeypatch.setattr(modeling_qwen3_5, name, wrapped(getattr(modeling_qwen3_5, name)))
    if not is_applied_first:
        apply(patched)
    assert relative_error(logits_of(patched), logits_of(plain)) < 1e-4 < relative_error(undisturbed, logits_of(plain))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_an_attention_function_gets_its_module_and_every_keyword(family):
    def attend(module, *args, **kwargs):
        module.seen = sorted(kwargs), kwargs["marker"]
        return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)

    plain, patched = tiny_model(family), tiny_model(family)
    apply(patched)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, noting=attend):
        for model in (plain, patched):
            model.config._attn_implementation = "noting"
            model(**batch(), marker=7, use_cache=False)
    assert patched.model.layers[1].self_attn.seen == plain.model.layers[1].self_attn.seen


def test_an_implementation_of_experts_of_the_users_own():
    registry = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS

    @contextmanager
    def interfere(model):
        with (
            mock.patch.dict(registry._global_mapping, mine=wrapped(registry["batched_mm"])),
            mock.patch.object(model.config, "_experts_implementation_internal", "mine"),
        ):
            yield

    assert_like_unpatched("bare", interfere)


def test_a_fallback_warns_once_with_its_cause():
    model = tiny_model("llama")
    apply(model)
    for layer in model.model.layers:
        forward_hook(layer.mlp.act_fn, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            train_once(model, batch())
    (message,) = (str(each.message) for each in caught)
    assert message.startswith("Arcweld leaves an MLP to transformers: its activation is hooked")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: model])
def test_a_model_with_accelerates_hooks_stays_patched(duplicate):
    model = tiny_model("llama")
    apply(model)
    expected, calls = counted_step(model)
    for module in (model, *model.model.layers, model.model.norm):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    results, later_calls = counted_step(duplicate(model))
    assert_same(results, expected, 0)
    assert later_calls == calls


def test_what_zero3_does_to_every_module_costs_only_the_residual_sums_and_the_linear_layers(monkeypatch):
    """A stand-in. The tests with DeepSpeed itself run where it is installed."""

    def hook(_module, _args, output):
        return tree_map_only(torch.Tensor, lambda each: each.view_as(each), output)

    def linear(*args):
        return torch._C._nn.linear(*args)

    hook.__module__, linear.__module__ = "deepspeed.runtime.zero.parameter_offload", "deepspeed.runtime.zero.linear"
    model = tiny_model("llama")
    expected = train_once(model, batch())
    monkeypatch.setattr(nn.functional, "linear", linear)
    for module in model.modules():
        module.register_forward_hook(hook)
    layers = {name for name, _ in model.named_modules() if name.endswith("_proj")}
    assert apply(model).skipped.keys() == {"model.layers.0", "model.layers.1", *layers}
    results, calls = counted_step(model)
    assert_same(results, expected)
    assert [calls[op] for op in ("linear_cross_entropy", "rms_norm", "rotary", "gated_activation")] == [1, 5, 4, 2]


def test_remove_under_a_wrapper_that_holds_the_patched_forward():
    plain, patched = tiny_model("llama"), tiny_model("llama")
    apply(patched)
    with instance_forward(plain.model.norm, None), instance_forward(patched.model.norm, None):
        remove(patched)
        results, calls = counted_step(patched)
        assert_same(results, train_once(plain, batch()), 0)
    assert not calls
