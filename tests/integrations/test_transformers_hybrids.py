"""The gated delta nets of Qwen3-Next and Qwen3.5."""

import inspect
import sys
import types
from itertools import pairwise

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from arcweld.integrations._transformers.formula import unwrap_kernel
from arcweld.integrations.transformers import apply
from harness.models import VOCAB, OpCounter, assert_same, batch, relative_error, spy_on, tiny_model, train_once

both_families = pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
# With their names in the packages that transformers looks for.
KERNELS = {
    "chunked_delta_rule": ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"),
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
    with OpCounter() as counter, spy_on("causal_conv1d") as conv, spy_on("chunked_delta_rule") as rule:
        assert_same(train_once(model, inputs), expected)
    for op in ("causal_conv1d", "chunked_delta_rule", "gated_rms_norm"):
        assert counter.calls[op] == counter.calls[f"{op}_backward"] == 1
    assert conv.call_args.args[0]._base is not None
    assert len({x.untyped_storage().data_ptr() for x in rule.call_args.args[:3]}) == 1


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
    with spy_on("chunked_delta_rule") as rule:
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
    assert (counter.calls["causal_conv1d"], counter.calls["chunked_delta_rule"]) == (3, 3)


def assert_stays_in_force(op, model, calls):
    with OpCounter() as counter:
        train_once(model, batch())
    assert len(calls) == 1
    assert {name: counter.calls[name] for name in KERNELS} == {name: name != op for name in KERNELS}


def counted(name, calls):
    plain = inspect.unwrap(unwrap_kernel(getattr(modeling_qwen3_5, name)))

    def kernel(*args, **kwargs):
        calls.append(args)
        return plain(*args, **kwargs)

    kernel.__signature__ = inspect.signature(plain)
    return plain, kernel


@pytest.mark.parametrize("op", KERNELS)
def test_an_installed_packages_kernel_stays_in_force(op, monkeypatch):
    (name, name_in_package), calls = KERNELS[op], []
    plain, kernel = counted(name, calls)
    monkeypatch.setitem(sys.modules, "some_kernels", types.SimpleNamespace(**{name_in_package: kernel}))
    monkeypatch.setattr(hub_kernels, "_KERNELS_INTERNAL_PATH_MAPPINGS", {})
    decorate = hub_kernels.use_kernel_func_from_hub_with_fallback(name_in_package, "some_kernels")
    monkeypatch.setattr(modeling_qwen3_5, name, decorate(plain))
    model = tiny_model("qwen3_5_text")
    assert apply(model).skipped == {"model.layers.0.linear_attn": f"an installed kernel runs its {name}"}
    assert_stays_in_force(op, model, calls)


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
