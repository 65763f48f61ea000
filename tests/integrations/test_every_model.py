"""Every causal LM of the installed transformers that can be built small, patched, against itself unpatched.

The types that Liger patches and a seeded sample run by default, and all of them with `ARCWELD_ALL_MODELS=1`.
"""

import inspect
import os
import random
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS

from arcweld.integrations.transformers import apply
from harness.models import FAMILIES, VOCAB, WITH_VISION, batch, random_model, tiny_model
from harness.op_counts import OpCounter, assert_report_is_true
from harness.steps import assert_bf16_is_as_close_to_fp32, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("error:Arcweld leaves")

IS_WHOLE = os.environ.get("ARCWELD_ALL_MODELS") == "1"
TYPES = sorted(CAUSAL_LMS)
# One of each way to reach a head and a loss, and then any.
SAMPLE = ["bart", "bert", "git", "gpt2", "mamba", *random.Random(0).sample(TYPES, 10)]
# Liger 0.8.7's, less the listed families and Pixtral's tower. A multimodal type stands for its text model's too.
LIGER = """deepseek_v2 deepseek_v4 exaone4 falcon_h1 gemma glm4v glm4v_moe hunyuan_v1_dense hunyuan_v1_moe internvl
    llava mllama muse_glimmer nemotron paligemma qwen2_vl smolvlm"""
# A LayerNorm with and without a weight, and a gate before an RMSNorm, whole and in groups.
OTHER_NORMS = ["cohere2", "olmo", "mamba2", "nemotron_h"]
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim input_embedding_size
        output_embedding_size out_hidden_size lru_width ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff mlp_dim
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size""",
    16: """head_dim global_head_dim swa_head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank
        o_lora_rank qk_rope_head_dim qk_nope_head_dim index_head_dim indexer_head_dim linear_head_dim hc_lowrank
        linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size state_size
        mamba_chunk_size chunk_size mamba_head_dim ple_embed_dim pronunciation_embed_dim shape_embed_dim""",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim mamba_n_heads mamba_num_heads",
    4: """num_attention_heads num_key_value_heads num_kv_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads indexer_n_heads zero_expert_num
        num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers""",
    2: "num_experts_per_tok moe_topk moe_k depth",
    1: "n_group topk_group n_groups first_k_dense_replace pad_token_id",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"is_decoder": True, "initializer_range": 0.1, "init_std": 0.1}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4}
# What the sizes above leave missing or inconsistent.
OTHERS = {
    "big_bird": {"attention_type": "original_full"},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 0.5}, "ffn_config": {"ffn_hidden_size": 64}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 4}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_rms_norm": True, "mamba_d_ssm": 128, "mamba_n_groups": 2},
    "git": {"vision_config": {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 16}},
    "glm4v": {"text_config": _SECTIONS},
    "glm4v_moe": {"text_config": _SECTIONS | {"partial_rotary_factor": 1.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "mllama": {"text_config": {"cross_attention_layers": []}},
    "qwen2_vl": {"text_config": _SECTIONS, "vision_config": {"embed_dim": 16}},
    "qwen4_exp_text": _INDEXER,
    # It seeds its dropout itself.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "hidden_dropout_prob": 0.0}
    | {"local_attention_probs_dropout_prob": 0.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(config):
    """Whatever derives from these, such as each layer's type, is left for the config to work out again."""
    names = inspect.signature(type(config)).parameters
    settings = {name: value for name, value in SMALL.items() if name in names}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = small_settings(value) | {"model_type": value.model_type}
    return settings


def loss_and_gradients(model):
    """With the same dropout each time. Some gradients are 0 but for rounding, so they are judged together."""
    torch.manual_seed(1)
    images = {"pixel_values": torch.randn(3, 3, 16, 16)} if model.config.model_type == "git" else {}
    loss, *gradients = train_once(model, batch() | {"use_cache": False, **images}).values()
    return loss, torch.cat([each.flatten() for each in gradients])


def small_model(model_type):
    """With its loss and gradients. Skips the test unless these sizes make one that trains."""
    if model_type in FAMILIES | WITH_VISION or model_type not in transformers.CONFIG_MAPPING:
        return (model := tiny_model(model_type)), loss_and_gradients(model)
    auto = transformers.AutoModelForCausalLM if model_type in CAUSAL_LMS else transformers.AutoModelForImageTextToText
    try:
        settings = small_settings(transformers.AutoConfig.for_model(model_type))
        for name, value in OTHERS.get(model_type, {}).items():
            settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
        config = transformers.AutoConfig.for_model(model_type, **settings)
        with torch.device("meta"):
            assert auto.from_config(config).num_parameters() < 2e7, "too large"
        model = random_model(auto, config)
        results = loss_and_gradients(model)
        assert all(each.isfinite().all() for each in results), "not finite"
    except Exception as error:
        if model_type in LIGER.split():
            raise
        pytest.skip(f"{model_type} can't be built small: {error!r:.150}")
    return model, results


def assert_unchanged(model, expected, report):
    with OpCounter() as counter:
        actual = loss_and_gradients(model)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert_report_is_true(report, counter)


def norms_of(model):
    return {module for module in model.modules() if "Norm" in type(module).__name__ and not any(module.children())}


@pytest.fixture(scope="module")
def logit_free():
    return set()


@pytest.mark.parametrize("model_type", TYPES if IS_WHOLE else dict.fromkeys(SAMPLE))
def test_apply_changes_neither_the_loss_nor_the_gradients(model_type, logit_free):
    model, expected = small_model(model_type)
    try:
        report = apply(model)
    except ValueError as error:
        pytest.skip(str(error))
    assert_unchanged(model, expected, report)
    if "loss" in report.replaced:
        logit_free.add(model_type)


@pytest.mark.parametrize("model_type", [*LIGER.split(), *OTHER_NORMS])
def test_these_get_the_loss_and_every_norm(model_type):
    model, expected = small_model(model_type)
    report = apply(model)
    assert "loss" in report.replaced
    assert set(map(model.get_submodule, report.replaced["norm"])) == norms_of(model.get_decoder())
    assert_unchanged(model, expected, report)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("model_type", ["cohere2", "olmo", "nemotron", "mamba2", "falcon_h1"])
def test_other_norms_in_bf16_are_as_close_to_fp32_as_they_were(model_type, autocast, device):
    model = small_model(model_type)[0].to(device)
    assert_bf16_is_as_close_to_fp32(model, batch(device) | {"use_cache": False}, autocast)


def test_a_tower_by_itself_gets_its_norms():
    config = transformers.PixtralVisionConfig(**small_settings(transformers.PixtralVisionConfig()))
    model, images = random_model(transformers.AutoModel, config), torch.randn(1, 3, 32, 32)
    expected = model(images).last_hidden_state
    assert set(map(model.get_submodule, apply(model).replaced["norm"])) == norms_of(model)
    with warnings.catch_warnings(action="ignore"):  # Its rotary tables have no batch dimension.
        assert relative_error(model(images).last_hidden_state, expected) < 1e-4


@pytest.mark.skipif(not IS_WHOLE, reason="needs ARCWELD_ALL_MODELS=1")
def test_most_get_the_logit_free_loss(logit_free):
    print(f"\n{len(logit_free)} of {len(TYPES)} types get the logit-free loss")
    assert len(logit_free) >= 150
