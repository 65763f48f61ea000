"""The gated delta nets of Qwen3-Next and Qwen3.5."""

import inspect
import sys
import types
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

import arcweld
from arcweld.integrations._transformers import delta_rule
from arcweld.integrations._transformers.delta_gates import put_off_gates
from arcweld.integrations._transformers.formula import unwrap_kernel
from arcweld.integrations._transformers.source import Source
from arcweld.integrations.transformers import apply
from harness.models import VOCAB, batch, tiny_model
from harness.op_counts import OpCounter, spy_on
from harness.steps import assert_bf16_is_as_close_to_fp32, assert_same, relative_error, train_once

both_families = pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
# With their names in the packages that transformers looks for.
KERNELS = {
    "gdn_chunked_merged": ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_fn"),
}


def tokens(length, seed=0):
    return torch.randint(1, VOCAB - 1, (length,), generator=torch.Generator().manual_seed(seed))


@both_families
def test_the_whole_layer_trains_on_the_ops_without_copies_of_its_heads(family, device, monkeypatch):
    model = tiny_model(family, device, use_cache=False)
    inputs = dict.fromkeys(("input_ids", "labels"), tokens(150).view(2, 75).to(device))
    with monkeypatch.context() as patch:  # In transformers' chunks, the gates' gradient cancels to three digits.
        modeling = inspect.getmodule(model)
        patch.setattr(modeling, "torch_chunk_gated_delta_rule", modeling.torch_recurrent_gated_delta_rule)
        expected = train_once(model, inputs)
    apply(model)
    with OpCounter() as counter, spy_on("causal_conv1d") as conv:
        assert_same(train_once(model, inputs), expected)
    for op in ("causal_conv1d", "gdn_chunked_merged", "gated_rms_norm"):
        assert counter.calls[op] == counter.calls[f"{op}_backward"] == 1
    assert conv.call_args.args[0]._base is not None


def test_a_step_neither_adds_nor_copies_its_tokens_activations():
    """It is profiled, since under a dispatch mode the layers take the compiler's path."""
    model = tiny_model("qwen3_5_text", use_cache=False)
    inputs = dict.fromkeys(("input_ids", "labels"), tokens(74).view(2, 37))
    expected = train_once(model, inputs)
    apply(model)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as trace:
        results = train_once(model, inputs)
    assert_same(results, expected, 1e-3)
    passes = "add", "add_", "mul", "sigmoid", "softplus", "clone", "zeros"
    events = [each for each in trace.events() if each.name.removeprefix("aten::") in passes and not is_in_an_op(each)]
    on_tokens = [each.input_shapes[0] for each in events if each.input_shapes[0][:2] == [2, 37]]
    assert [shape for shape in on_tokens if len(shape) > 2] == []


def is_in_an_op(event):
    return event is not None and (event.name.startswith("arcweld::") or is_in_an_op(event.cpu_parent))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_keeps_its_accuracy_in_16_bits(autocast, device):
    assert_bf16_is_as_close_to_fp32(tiny_model("qwen3_5_text", device, use_cache=False), batch(device), autocast)


@pytest.mark.parametrize("frozen", ["in_proj_qkv", "in_proj", "embed_tokens"])
def test_projections_that_share_an_input_may_be_frozen(frozen, device):
    model = tiny_model("qwen3_5_text", device, use_cache=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name and "input_layernorm" not in name)
    expected = train_once(model, batch(device))
    apply(model)
    assert_same(train_once(model, batch(device)), expected, 1e-3)


def test_gates_that_the_layer_also_reads_are_left_where_they_are():
    def put_off(forward):
        return put_off_gates(Source(forward), ["rule"])

    def only_passed_on(self, a, b, rule):
        beta = b.sigmoid()
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        return rule(g=g, beta=beta)

    def also_returned(self, a, b, rule):
        beta = b.sigmoid()
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        return rule(g=g, beta=beta), g

    def doubled(self, a, b, rule):
        beta = b.sigmoid()
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        return rule(g=g, beta=2 * beta)

    assert list(map(put_off, (only_passed_on, also_returned, doubled))) == [True, False, False]


@both_families
def test_a_packed_batch_trains_as_its_sequences_do_alone(family, device, tmp_path):
    examples = [{"input_ids": tokens(length, length).tolist()} for length in (70, 2, 9, 64, 5, 3)]

    def train(model, packs):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=3 if packs else 1,
            gradient_accumulation_steps=1 if packs else 3,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            save_strategy="no",
            use_cpu=device.type == "cpu",
        )
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=packs, return_seq_idx=packs)
        trainer = transformers.Trainer(model, arguments, collator, train_dataset=examples)
        trainer.train()
        logs = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:2]]
        return {"logs": torch.tensor(logs), **model.state_dict()}

    plain, patched = (tiny_model(family, use_cache=False) for _ in range(2))
    plain.config.output_router_logits = patched.config.output_router_logits = False  # Its loss is the whole batch's.
    apply(patched)
    with mock.patch.object(delta_rule, "gdn_chunked_merged", wraps=delta_rule.gdn_chunked_merged) as rule:
        assert_same(train(patched, packs=True), train(plain, packs=False))
    assert [len(call.kwargs["cu_seqlens"]) for call in rule.call_args_list] == [4, 4]


@pytest.mark.parametrize("bounds", [[0, 1, 3], [0, 5, 12]], ids=["shorter than the filter", "longer"])
def test_a_packed_batch_that_fills_a_cache(bounds, device):
    model, ids = tiny_model("qwen3_5_text", device), tokens(bounds[-1])[None].to(device)

    def after_the_delta_net(ids, **packing):
        return model(ids, use_cache=True, output_hidden_states=True, **packing).hidden_states[1]

    expected = torch.cat([after_the_delta_net(ids[:, begin:end]) for begin, end in pairwise(bounds)], 1)
    apply(model)
    assert relative_error(after_the_delta_net(ids, cu_seq_lens_q=torch.tensor(bounds, device=device)), expected) < 1e-5


@both_families
@torch.no_grad()
def test_a_prefill_in_pieces(family, device):
    model, ids = tiny_model(family, device, output_router_logits=False).eval(), tokens(160).view(2, 80).to(device)
    expected, cache, logits = model(ids).logits, transformers.DynamicCache(config=model.config), []
    apply(model)
    with OpCounter() as counter:
        for piece in ids.split([2, 70, 1, 7], 1):
            logits.append(model(piece, None, None, cache).logits)
    assert relative_error(torch.cat(logits, 1), expected) < 1e-4
    assert (counter.calls["causal_conv1d"], counter.calls["gdn_chunked"]) == (3, 3)


def assert_stays_in_force(op, model, calls):
    with OpCounter() as counter:
        train_once(model, batch())
    assert len(calls) == 1
    counter.calls["gdn_chunked_merged"] += counter.calls["gdn_chunked"]  # After a convolution in another layout.
    assert {name: counter.calls[name] for name in KERNELS} == {name: name != op for name in KERNELS}


def counted(name, calls):
    plain = inspect.unwrap(unwrap_kernel(getattr(modeling_qwen3_5, name)))

    def kernel(*args, **kwargs):
        calls.append(args)
        return plain(*args, **kwargs)

    kernel.__signature__ = inspect.signature(plain)
    return plain, kernel


def install_kernel(op, monkeypatch):
    (name, name_in_package), calls = KERNELS[op], []
    plain, kernel = counted(name, calls)
    monkeypatch.setitem(sys.modules, "some_kernels", types.SimpleNamespace(**{name_in_package: kernel}))
    monkeypatch.setattr(hub_kernels, "_KERNELS_INTERNAL_PATH_MAPPINGS", {})
    decorate = hub_kernels.use_kernel_func_from_hub_with_fallback(name_in_package, "some_kernels")
    monkeypatch.setattr(modeling_qwen3_5, name, decorate(plain))
    return name, calls


@pytest.mark.parametrize("op", KERNELS)
def test_an_installed_packages_kernel_stays_in_force(op, monkeypatch):
    name, calls = install_kernel(op, monkeypatch)
    model = tiny_model("qwen3_5_text")
    assert apply(model).skipped == {"model.layers.0.linear_attn": f"an installed kernel runs its {name}"}
    assert_stays_in_force(op, model, calls)


def test_an_installed_rule_gives_way_to_arcwelds_kernel(device, monkeypatch):
    _, calls = install_kernel("gdn_chunked_merged", monkeypatch)
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny_model("qwen3_5_text", device, **sizes).bfloat16()
    is_ours = not apply(model).skipped
    train_once(model, batch(device))
    assert is_ours == (not calls) == (arcweld.backend(device) == "hopper")


@pytest.mark.parametrize("op", KERNELS)
def test_a_kernel_from_the_hub_stays_in_force(op):
    model, (name, _), calls = tiny_model("qwen3_5_text"), KERNELS[op], []
    functions = getattr(model.model.layers[0].linear_attn, "_kernel_funcs", None) or pytest.skip("needs kernels")
    apply(model)
    (own,) = (each for each in functions.values() if type(each) is type(getattr(modeling_qwen3_5, name)))
    _, kernel = counted(name, calls)
    own.forward = types.MethodType(lambda _, *args, **kwargs: kernel(*args, **kwargs), own)  # As `kernelize` does.
    assert_stays_in_force(op, model, calls)


def test_a_convolution_that_arcweld_lacks_is_left_to_transformers():
    model = tiny_model("qwen3_5_text", linear_conv_kernel_dim=5)
    expected = train_once(model, batch())
    apply(model)
    with pytest.warns(UserWarning, match="convolution to transformers: its activation, dilation or width"):
        assert_same(train_once(model, batch()), expected)


def test_the_layer_compiles_whole():
    model, hidden = tiny_model("qwen3_5_text"), torch.randn(1, 9, 32)
    layer = model.model.layers[0].linear_attn
    expected = torch.cat([layer(part) for part in hidden.split([4, 5], 1)], 1)
    apply(model)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(hidden, cu_seq_lens_q=torch.tensor([0, 4, 9])), expected) < 1e-5
