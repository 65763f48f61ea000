"""Every causal LM of the installed transformers that can be built small, patched, against itself unpatched.

A seeded sample runs by default, and all of them with `ARCWELD_ALL_MODELS=1`.
"""

import inspect
import os
import random

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from arcweld.integrations.transformers import apply
from harness.models import (
    FAMILIES,
    VOCAB,
    WITH_VISION,
    OpCounter,
    assert_report_is_true,
    batch,
    random_model,
    tiny_model,
    train_once,
)

IS_WHOLE = os.environ.get("ARCWELD_ALL_MODELS") == "1"
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# One of each way to reach a head and a loss, and then any.
SAMPLE = ["bart", "bert", "cohere2", "git", "gpt2", "mamba", *random.Random(0).sample(TYPES, 10)]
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
    loss, *gradients = train_once(model, batch() | {"use_cache": False}).values()
    return loss, torch.cat([each.flatten() for each in gradients])


def small_model(model_type):
    """None if these sizes don't make one that trains."""
    if model_type in FAMILIES | WITH_VISION:
        return tiny_model(model_type)
    auto = transformers.AutoModelForCausalLM
    try:
        settings = small_settings(transformers.AutoConfig.for_model(model_type))
        config = transformers.AutoConfig.for_model(model_type, **settings)
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > 2e7:
                return None
        model = random_model(auto, config)
        return model if all(each.isfinite().all() for each in loss_and_gradients(model)) else None
    except Exception:
        return None


@pytest.fixture(scope="module")
def logit_free():
    types = set()
    yield types
    print(f"\n{len(types)} of {len(TYPES)} types get the logit-free loss")
    assert len(types) >= (150 if IS_WHOLE else 0)


@pytest.mark.filterwarnings("error:Arcweld leaves")
@pytest.mark.parametrize("model_type", TYPES if IS_WHOLE else dict.fromkeys(SAMPLE))
def test_apply_changes_neither_the_loss_nor_the_gradients(model_type, logit_free):
    if (model := small_model(model_type)) is None:
        pytest.skip("it can't be built small")
    expected = loss_and_gradients(model)
    try:
        report = apply(model)
    except ValueError as error:
        pytest.skip(str(error))
    with OpCounter() as counter:
        actual = loss_and_gradients(model)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert_report_is_true(report, counter)
    if "loss" in report.replaced:
        logit_free.add(model_type)
