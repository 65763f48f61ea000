"""Tiny random transformers models, and how a patched one is compared with its unpatched twin."""

import copy
from collections import Counter

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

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
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}}
WITH_VISION = {
    "gemma3": {
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
        "image_token_index": VOCAB - 1,
    },
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}


def tiny_model(family, device="cpu", **options):
    """In training mode, with norms' weights and biases that aren't their neutral initial values."""
    torch.manual_seed(0)
    if family in WITH_VISION:
        text = _COMMON | FAMILIES[f"{family}_text"] | options
        settings, auto = {"text_config": text, **WITH_VISION[family]}, transformers.AutoModelForImageTextToText
    else:
        settings, auto = _COMMON | FAMILIES.get(family, {}) | options, transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(settings)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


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


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_same(actual, expected, tolerance=1e-4):
    """Tensors by name, in fp32. A name may have a wrapper's prefix, so they pair by their order."""
    assert len(actual) == len(expected) > 0
    errors = {
        name: relative_error(*pair) for name, *pair in zip(expected, actual.values(), expected.values(), strict=True)
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


class OpCounter(TorchDispatchMode):
    """Counts the calls of Arcweld's ops by name, and notes the shape of every result."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "arcweld":
            self.calls[op.overloadpacket.__name__] += 1
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result
