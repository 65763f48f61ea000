"""Tiny random transformers models, and how a patched one is compared with its unpatched twin."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import arcweld
from arcweld.integrations.transformers import apply, token_logps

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


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def train_once(model, inputs):
    """The loss, and each parameter's gradient."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def own_loss(model, inputs):
    return model(**inputs).loss


def loss_from_logps(model, inputs):
    return -token_logps(model, **inputs).logp.sum() / (inputs["labels"][:, 1:] != -100).sum()


def mean_gradients(model, rank, loss_of=own_loss):
    """Over every rank's batch."""
    for index in range(rank.count):
        (loss_of(model, batch(rank.device, index)) / rank.count).backward()
    return gradients(model)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_same(actual, expected, tolerance=1e-4):
    """Tensors by name, in fp32. A name may have a wrapper's prefix, so they pair by their order."""
    assert len(actual) == len(expected) > 0
    errors = {
        name: relative_error(*pair) for name, *pair in zip(expected, actual.values(), expected.values(), strict=True)
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_bf16_is_as_close_to_fp32(model, inputs, autocast):
    """With `apply` as without."""

    def flat_gradient():
        return torch.cat([each.flatten() for name, each in train_once(model, inputs).items() if name != "loss"])

    model.bfloat16().float()
    truth = flat_gradient()
    model.to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        plain = flat_gradient()
        apply(model)
        patched = flat_gradient()
    assert patched.dtype == plain.dtype
    assert relative_error(patched, truth) < 1.5 * relative_error(plain, truth)


def spy_on(op):
    return mock.patch.object(arcweld, op, wraps=getattr(arcweld, op))


_PARTS = {
    "linear_cross_entropy": ["loss"],
    "rms_norm": ["norm"],
    "gated_rms_norm": ["norm"],
    "chunked_delta_rule": ["delta_rule"],
    "gdn_chunked": ["delta_rule"],
    "gdn_chunked_merged": ["delta_rule"],
    "layer_norm": ["norm"],
    "add_rms_norm": ["norm", "residual"],
    "gated_activation": ["activation"],
    "gated_activation_swiglu": ["activation"],
    "gated_linear": ["activation"],
    "rotary": ["rotary"],
    "moe_mlp": ["experts"],
    "moe_combine": ["experts"],
}
_DENSE_PARTS = {"weight0": "linear", "weight1": "linear", "weight2": "linear", "q_eps": "norm", "k_eps": "norm"}


def _parts(op, args):
    """Those of a report that this call runs. Queries and keys are a rotation each."""
    yield from _PARTS.get(op, ())
    if op in ("linear", "gated_linear", "gated_down", "attention_inputs"):
        yield from (part for name, part in _DENSE_PARTS.items() if args.get(name) is not None)
    if op == "linear" and args["residual"] is not None:
        yield "residual"
    if op == "attention_inputs" and args["cos"].numel():
        yield from ("rotary", "rotary")


class OpCounter(TorchDispatchMode):
    """Counts the calls of Arcweld's ops by name and the parts that they run, and notes the shape of every result."""

    def __init__(self):
        super().__init__()
        self.calls, self.parts, self.shapes = Counter(), Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "arcweld":
            self.calls[name := op.overloadpacket.__name__] += 1
            self.parts.update(_parts(name, dict(zip((each.name for each in op._schema.arguments), args, strict=False))))
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


def assert_report_is_true(report, counter):
    """`counter` has watched a training step."""
    for part in report.replaced:
        assert counter.parts[part] >= len(report.replaced[part]), part
    assert "loss" not in report.replaced or not {(3, 12, VOCAB), (36, VOCAB)} & counter.shapes
