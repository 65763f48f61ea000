"""A whole training step of a transformers model with random weights: as it is, with Liger, and with Arcweld."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

import arcweld
from arcweld.bench import Variant, Work
from arcweld.bench._suite import StepCase, StepSuite

QWEN3_1_7B = {
    "model_type": "qwen3",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
VOCAB = 151_936


def step_flops(config: Any, batch: int, length: int) -> int:
    """The products of both passes, with the half of attention that is causal."""
    has_experts = hasattr(config, "num_experts")
    inner = config.moe_intermediate_size * config.num_experts_per_tok if has_experts else config.intermediate_size
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * inner) + length * queries
    return int(6 * batch * length * (config.num_hidden_layers * layer + config.hidden_size * config.vocab_size))


def in_float64(model: Any) -> Any:
    model.set_experts_implementation("eager")  # PyTorch's grouped product has no float64.
    return model.double()


def make_case(
    architecture: dict[str, Any],
    batch: int,
    length: int,
    layers: int,
    vocab: int,
    experts: int | None = None,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> StepCase:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings: dict[str, Any] = {**architecture, "num_hidden_layers": layers, "vocab_size": vocab, "use_cache": False}
    if experts:
        settings["num_experts"] = experts

    def make_model() -> Any:
        with device:
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=dtype).train()

    return StepCase(
        make_model=make_model,
        in_float64=in_float64,
        tokens=torch.randint(vocab, (batch, length), device=device),
        work=Work(flops=step_flops(AutoConfig.for_model(**settings), batch, length)),
        checked={"first_norm": "model.layers.0.input_layernorm.weight", "last_norm": "model.norm.weight"},
    )


@contextmanager
def with_arcweld(model: Any, recompute: bool = True) -> Iterator[None]:
    arcweld.integrations.transformers.apply(model, recompute=recompute)
    yield


@contextmanager
def with_liger(model: Any) -> Iterator[None]:
    """Liger also replaces names in the model's source file, which the next variant must find as they were."""
    from liger_kernel import transformers as liger

    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        yield


VARIANTS = [
    Variant("arcweld", with_arcweld, requires="transformers"),
    Variant("arcweld-keep", partial(with_arcweld, recompute=False), requires="transformers"),
    Variant("liger", with_liger, peer=True, requires="liger_kernel.transformers.monkey_patch", devices=["cuda"]),
    Variant("plain", nullcontext, peer=True, requires="transformers"),
]

qwen3_step = StepSuite(
    "qwen3_step",
    dims=["B", "S", "layers", "V"],
    shapes=[(2, 4096, 28, VOCAB), (4, 4096, 28, VOCAB)],
    cpu_shapes=[(1, 128, 1, 8192)],
    case=partial(make_case, QWEN3_1_7B),
    variants=VARIANTS,
)
qwen3_moe_step = StepSuite(
    "qwen3_moe_step",
    dims=["B", "S", "layers", "V", "E"],
    shapes=[(2, 4096, 4, VOCAB, 128)],
    cpu_shapes=[(1, 128, 1, 8192, 8)],
    case=partial(make_case, QWEN3_30B_A3B),
    variants=VARIANTS,
)
