"""Which model a step trains, and how."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from arcweld.bench._errors import UsageError, one_line
from arcweld.bench._step.variants import VARIANTS
from arcweld.bench._suite import Variant, fits_a_name

# The sizes after a shape's B and S, and what a config calls them.
_CONFIG_NAMES = {"layers": "num_hidden_layers", "V": "vocab_size", "E": "num_experts"}


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a model is trained. With the defaults every weight is, and all activations are kept."""

    lora_rank: int | None = None
    checkpointing: bool = False
    cuda_graph: bool = False
    fp8: bool = False
    """For the floor and the tolerance. Each variant brings its own FP8."""

    def __or__(self, other: "Training") -> "Training":
        return Training(
            lora_rank=other.lora_rank or self.lora_rank,
            checkpointing=other.checkpointing or self.checkpointing,
            cuda_graph=other.cuda_graph or self.cuda_graph,
            fp8=other.fp8 or self.fp8,
        )

    @property
    def suffix(self) -> str:
        parts = {
            "_fp8": self.fp8,
            f"_lora{self.lora_rank}": self.lora_rank,
            "_checkpointed": self.checkpointing,
            "_graphed": self.cuda_graph,
        }
        return "".join(part for part, is_on in parts.items() if is_on)

    def prepare(self, model: Any) -> None:
        if self.checkpointing:
            # A graph can't restore the generator's state, and these steps draw nothing.
            model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": not self.cuda_graph})
        if self.lora_rank:
            from peft import LoraConfig, get_peft_model

            # The usual zeros in B would hide the adapters from the check. PEFT adds its layers in place.
            get_peft_model(model, LoraConfig(r=self.lora_rank, target_modules="all-linear", init_lora_weights=False))

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, lr=1e-5, fused=True, capturable=self.cuda_graph)

    def precision(self, dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
        """PEFT's adapters are in fp32, and autocast runs their products in the model's dtype."""
        return torch.autocast(device.type, dtype, enabled=bool(self.lora_rank) and dtype.itemsize == 2)


@dataclass(frozen=True)
class StepSuite:
    """Training steps of one causal LM, whose `config` is as in a `config.json`."""

    model_name: str
    config: Mapping[str, Any]
    _: KW_ONLY
    dims: Sequence[str]
    shapes: Sequence[Sequence[int]]
    cpu_shapes: Sequence[Sequence[int]]
    training: Training = Training()
    variants: Sequence[Variant] = VARIANTS

    @property
    def name(self) -> str:
        return f"{self.model_name}_step{self.training.suffix}"

    @property
    def requirements(self) -> list[str]:
        return ["transformers", "peft"] if self.training.lora_rank else ["transformers"]

    def make_model(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        """With random weights, and before `training.prepare`."""
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**self.config)
        config.update({_CONFIG_NAMES[dim]: size for dim, size in zip(self.dims[2:], shape[2:], strict=True)})
        config.update({"use_cache": False, "output_router_logits": False})
        for name, value in config.to_dict().items():
            if name.endswith("layer_types") and value:
                setattr(config, name, list(itertools.islice(itertools.cycle(value), config.num_hidden_layers)))
            elif isinstance(value, float) and re.search("drop|jitter", name):  # A random step can't be checked.
                setattr(config, name, 0.0)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        # Without SDPA, as with attention sinks, the default is eager attention. FlexAttention trains only on a GPU.
        if device.type == "cuda" and not model._supports_sdpa and model._supports_flex_attn:
            model.set_attn_implementation("flex_attention")
        return model


def load_config(path: Path) -> StepSuite:
    """The suite of a `config.json`, named after its folder. Of a multimodal model it takes the language model."""
    if not path.is_file():
        raise UsageError(f"no config file {path}")
    try:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

        config = AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config()
        layers = config.num_hidden_layers
    except Exception as error:
        raise UsageError(f"can't load {path} as a model's config: {one_line(error)}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{path}: transformers has no causal LM of type {config.model_type}")
    name = path.absolute().parent.name if path.stem == "config" else path.stem
    return StepSuite(
        "".join(each if fits_a_name(each) else "_" for each in name),
        config.to_dict(),
        dims=["B", "S", "layers"],
        shapes=[(1, 4096, layers)],
        cpu_shapes=[(1, 128, layers)],
    )
