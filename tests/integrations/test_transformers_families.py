"""Every family, patched, against its unpatched twin."""

import pytest
import torch

from arcweld.integrations.transformers import apply
from harness.models import FAMILIES, VOCAB, WITH_VISION, batch, tiny_model
from harness.op_counts import OpCounter, assert_report_is_true
from harness.steps import assert_bf16_is_as_close_to_fp32, assert_same, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("error:Arcweld leaves")
every_family = pytest.mark.parametrize("family", [*FAMILIES, *WITH_VISION])


def is_hybrid(family):
    return family.startswith(("qwen3_next", "qwen3_5", "qwen4"))


def has_experts(family):
    others = "mixtral", "qwen3_next", "deepseek_v3", "kimi_k25", "gpt_oss", "minimax_m2", "gemma4", "llama4"
    return "moe" in family or family.startswith(others)


@every_family
def test_loss_and_every_gradient_match(family, device):
    model, inputs = tiny_model(family, device), batch(device)
    expected = train_once(model, inputs)
    report = apply(model)
    with OpCounter() as counter:
        actual = train_once(model, inputs)
    assert_same(actual, expected)

    # Their norms follow each branch, or mix several streams.
    has_no_sum = family.startswith(("olmo", "qwen4"))
    optional = {
        "residual": not has_no_sum,
        "activation": family not in ("mixtral", "gpt_oss", "minimax_m2", "qwen3_vl_moe"),
        "experts": has_experts(family),
        "delta_rule": is_hybrid(family),
    }
    assert report.replaced.keys() == {
        "loss",
        "linear",
        "norm",
        "rotary",
        *(part for part in optional if optional[part]),
    }
    skipped = {"model.layers.0", "model.layers.1"} if has_no_sum else set()
    assert report.skipped.keys() == skipped
    assert_report_is_true(report, counter)


@every_family
def test_greedy_generation_matches(family, device):
    model, inputs = tiny_model(family, device).eval(), batch(device)
    model.config.get_text_config().output_router_logits = False
    del inputs["labels"]
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    apply(model)
    with OpCounter() as counter:
        actual = model.generate(**inputs, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    assert counter.calls["gated_delta_rule"] == (5 if is_hybrid(family) else 0)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_close_to_fp32_as_it_was(family, autocast, device):
    # With every expert chosen, no rounding can change a token's route.
    options = {"num_experts_per_tok": 4, "top_k_experts": 4} if has_experts(family) else {}
    # A delta net's first output is a multiple of q · k. Where that is near 0, its norm would magnify any rounding.
    options |= {"rms_norm_eps": 1e-2} if "linear_key_head_dim" in FAMILIES[family] else {}
    assert_bf16_is_as_close_to_fp32(tiny_model(family, device, **options), batch(device), autocast)


def test_gradients_reach_the_vision_tower(device):
    model, inputs = tiny_model("gemma3", device), batch(device)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    inputs["input_ids"][2, 1:5] = VOCAB - 1
    inputs["token_type_ids"] = (inputs["input_ids"] == VOCAB - 1).long()
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8, device=device)

    def tower_gradients():
        return {name: each for name, each in train_once(model, inputs).items() if "patch_embedding" in name}

    expected = tower_gradients()
    apply(model)
    assert_same(tower_gradients(), expected, 1e-3 if device.type == "cuda" else 1e-4)  # cuDNN convolves in TF32.


@pytest.mark.parametrize(
    "name", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "relu2", "sigmoid", "mish"]
)
def test_each_activation_is_matched_or_skipped(name):
    model = tiny_model("qwen3_moe", hidden_act=name)
    expected = train_once(model, batch())
    report = apply(model)
    assert_same(train_once(model, batch()), expected)
    modules = ["model.layers.0.mlp"] if name == "mish" else []
    assert report.skipped == dict.fromkeys(modules, "its activation is hooked, or isn't one that Arcweld has")


def test_scaled_rotary_tables_and_each_sequences_own_positions():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    model = tiny_model("llama", rope_parameters=yarn)
    inputs = batch() | {"position_ids": torch.arange(12) * torch.tensor([[1], [2], [7]])}
    expected = train_once(model, inputs)
    apply(model)
    assert_same(train_once(model, inputs), expected)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"cache_implementation": "static"}], ids="+".join)
def test_the_decode_step_with_other_caches(options):
    model, tokens = tiny_model("qwen3_5_text").eval(), batch()["input_ids"][:1]
    expected = model.generate(tokens, max_new_tokens=6, **options)
    apply(model)
    with torch.inference_mode():
        assert torch.equal(model.generate(tokens, max_new_tokens=6, **options), expected)


def test_a_layer_called_by_hand():
    model, hidden = tiny_model("qwen3").model, torch.randn(1, 5, 32)
    expected = model.layers[0](hidden, position_embeddings=model.rotary_emb(hidden, torch.arange(5)[None]))
    apply(model)
    angles = model.rotary_emb(hidden, torch.arange(5)[None])
    assert relative_error(model.layers[0](hidden, position_embeddings=angles), expected) < 1e-5
    assert relative_error(model.layers[0](hidden, None, position_embeddings=angles), expected) < 1e-5


def test_a_decode_step_that_needs_a_gradient_is_left_to_transformers():
    model, tokens = tiny_model("qwen3_5_text"), batch()["input_ids"][:1]
    apply(model)
    with torch.no_grad():
        _, cache = model(tokens[:, :-1], use_cache=True, return_dict=False)
    with OpCounter() as counter:
        logits = model(tokens[:, -1:], None, None, cache).logits
    assert "gated_delta_rule" not in counter.calls
    assert relative_error(logits, model(tokens).logits[:, -1:]) < 1e-4
