"""Rewrites the table in docs/integrations/families.md from what `apply` reports. The models have no weights."""

from pathlib import Path
from typing import Any

import torch
import transformers

import arcweld

PAGE = Path(__file__).parents[1] / "docs" / "integrations" / "families.md"
PARTS = ("loss", "linear", "norm", "residual", "rotary", "activation", "experts", "delta_rule")
TEXT = """deepseek_v3 gemma2 gemma3_text gemma4_text glm4 glm4_moe gpt_oss granite llama llama4_text minimax_m2
    ministral ministral3 mistral mixtral olmo2 olmo3 phi3 qwen2 qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen4_text smollm3"""
MULTIMODAL = "gemma3 gemma4 kimi_k25 llama4 qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"
# What a default config leaves out.
SETTINGS: dict[str, dict[str, Any]] = {
    "gemma4_text": {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "ministral": {"head_dim": 128},
}


def row(model_type: str, auto: Any) -> str:
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {})))
    report = arcweld.integrations.transformers.apply(model)
    counts = [str(len(report.replaced.get(part, ())) or "") for part in PARTS]
    skipped = {f"`{type(model.get_submodule(name)).__name__}`: {reason}" for name, reason in report.skipped.items()}
    return f"| {' | '.join([f'`{model_type}`', *counts, '; '.join(sorted(skipped))])} |"


def table() -> str:
    rows = [row(each, transformers.AutoModelForCausalLM) for each in TEXT.split()]
    rows += [row(each, transformers.AutoModelForImageTextToText) for each in MULTIMODAL.split()]
    header = ["Model type", *(f"`{part}`" for part in PARTS), "Skipped"]
    lines = [f"| {' | '.join(header)} |", "| --- " * len(header) + "|", *sorted(rows)]
    return f"With transformers {transformers.__version__}:\n\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    introduction, _, _ = PAGE.read_text().partition("With transformers ")
    PAGE.write_text(introduction + table())
