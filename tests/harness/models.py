"""Tiny random transformers models, and a batch for them."""

import copy

import pytest
import torch
import transformers

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 131
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": None,
}
# Hopper's kernels take these heads, whole or half rotated.
FUSED_SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
FUSED_SIZES |= {"head_dim": 64, "initializer_range": 0.07}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
_EXPERTS = _ROUTED | {"num_experts": 4, "moe_intermediate_size": 24}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_WHOLE_SECTIONS = {"rope_parameters": _SECTIONS | {"partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}}
_GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}
_GEMMA4 = {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 2.0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
_LLAMA4 = {
    "intermediate_size_mlp": 40,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 0],
}
_QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "rope_parameters": _SECTIONS,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
}
FAMILIES = {
    "llama": {"mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": _SLIDING | {"final_logit_softcapping": 2.0},
    "gemma3_text": _SLIDING,
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen3_next": _HYBRID | _SHARED_EXPERT,
    "qwen3_5_text": _HYBRID | {"rope_parameters": _SECTIONS},
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT | {"rope_parameters": _SECTIONS},
    "deepseek_v3": _LATENT,
    "gemma4_text": _SLIDING | _GEMMA4,
    "glm4": {},
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True},
    "gpt_oss": _SLIDING | _ROUTED | {"num_local_experts": 4, "swiglu_limit": 1.0},
    "granite": {"residual_multiplier": 0.6, "embedding_multiplier": 2.0, "logits_scaling": 1.5},
    "llama4_text": _LLAMA4,
    "minimax_m2": _ROUTED | {"num_local_experts": 4},
    "ministral": _SLIDING,
    "ministral3": {},
    "olmo2": {},
    "olmo3": _SLIDING,
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen4_text": _HYBRID | _QWEN4,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
# The language model's settings, and the others.
WITH_VISION = {
    "gemma3": (
        FAMILIES["gemma3_text"],
        {"vision_config": _GEMMA_TOWER, "mm_tokens_per_image": 4, "image_token_index": VOCAB - 1},
    ),
    "gemma4": (FAMILIES["gemma4_text"], {}),
    "kimi_k25": (_LATENT, {"vision_config": _GEMMA_TOWER, "projection_hidden_size": 16}),
    "llama4": (_LLAMA4, {"vision_config": _GEMMA_TOWER | {"projector_input_dim": 8, "projector_output_dim": 8}}),
    "qwen2_5_vl": (_WHOLE_SECTIONS | {"head_dim": 16, "hidden_size": 64}, _QWEN_TOWER),
    "qwen3_vl": (_WHOLE_SECTIONS, _QWEN_TOWER),
    "qwen3_vl_moe": (_WHOLE_SECTIONS | _EXPERTS, _QWEN_TOWER),
    "qwen3_5": (FAMILIES["qwen3_5_text"], _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER),
}


def tiny_model(family, device="cpu", **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    if family in WITH_VISION:
        text, others = WITH_VISION[family]
        settings, auto = {"text_config": _COMMON | text | options, **others}, transformers.AutoModelForImageTextToText
    else:
        settings, auto = _COMMON | FAMILIES.get(family, {}) | options, transformers.AutoModelForCausalLM
    return random_model(auto, transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))).to(device)


def random_model(auto, config):
    """In training mode, with norms' weights and biases that aren't their neutral initial values."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    return model.train()


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    defaults = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


def batch(device="cpu", seed=0):
    """Three sequences: one whole, one padded on the left, and one whose prompt has no labels."""
    input_ids = torch.randint(1, VOCAB - 1, (3, 12), generator=torch.Generator().manual_seed(seed))
    attention_mask, labels = torch.ones_like(input_ids), input_ids.clone()
    attention_mask[1, :3] = input_ids[1, :3] = 0
    labels[1, :4] = labels[2, :7] = -100
    tensors = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in tensors.items()}
