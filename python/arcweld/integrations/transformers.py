"""Arcweld's kernels in Hugging Face transformers models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from arcweld._arguments import BOOL, OPTIONAL_TENSOR, TENSOR, require
from arcweld._softmax.tokens import TokenStats
from arcweld.integrations._hosts import import_host

__all__ = ["Report", "apply", "token_logps"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `apply` did. Modules go by their names in the transformers model, whose own name is "".

    Attributes:
        replaced: The modules that now run on Arcweld, by part: "loss", "norm", "residual", "activation", "rotary",
            "experts" and "delta_rule". Parts that the model lacks are absent.
        skipped: The modules of those parts that were left as they are, each with the reason.
    """

    replaced: Mapping[str, tuple[str, ...]]
    skipped: Mapping[str, str]

    def __str__(self) -> str:
        counts = ", ".join(f"{part} × {len(names)}" for part, names in self.replaced.items())
        skipped = (f"Skipped {name or 'the loss'}: {why}" for name, why in self.skipped.items())
        return "\n".join([f"Replaced {counts}", *skipped])


def apply(model: nn.Module, *, keep_logits: bool | None = None, recompute: bool = True) -> Report:
    """Speeds up this one model, in place. Its state dict stays as it is, and so does the model if this raises.

    A second call only sets the options anew.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3, Gemma 2 or 3, Mixtral, Qwen3-MoE, Qwen3-Next or Qwen3.5, or a wrapper
            around one.
        keep_logits: Whether a call with `labels` computes and returns logits. By default it does in evaluation mode,
            and in training mode `logits` is None. A call without `labels` always does.
        recompute: As for `arcweld.linear_cross_entropy`. False is faster, and holds 2 bytes for each logit.
    """
    require("apply", ("a bool or None", (bool, type(None))), keep_logits=keep_logits)
    require("apply", BOOL, recompute=recompute)
    import_host("transformers")
    from arcweld.integrations._transformers import families, loss, patching

    replaced: dict[str, tuple[str, ...]] = {}
    skipped, chosen = {}, []
    for name, module, patch in families.match_modules(families.unwrap("apply", model)):
        if patch == loss.LOSS and not keep_logits:
            loss.require_logit_free(module)
        if not patching.is_patched(module) and (obstacle := patch.obstacle(module)):
            skipped[name] = obstacle
        else:
            replaced[patch.part] = (*replaced.get(patch.part, ()), name)
            chosen.append((module, patch))
    for module, patch in chosen:
        if not patching.is_patched(module):
            patching.install(module, patch)
        if patch == loss.LOSS:
            loss.configure(module, keep_logits=keep_logits, recompute=recompute)
    return Report(replaced=replaced, skipped=skipped)


def token_logps(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = True,
    argmax: bool = False,
    recompute: bool = True,
    **model_inputs: Any,
) -> TokenStats:
    """Each next token's statistics under any causal LM, without its logits. The model needn't have had `apply`.

    No other thread may call the model meanwhile. The options that aren't listed are `arcweld.linear_token_stats`'s.

    Args:
        model: A transformers model with a linear head, or a wrapper around one.
        input_ids: `[B, S]`.
        attention_mask: `[B, S]`. A token is ignored if it, or the one before it, has a 0 here.
        labels: `[B, S]`, not shifted: the tokens to score, with -100 for those to ignore. By default `input_ids`.
        model_inputs: Passed to the model, such as `position_ids`.

    Returns:
        Tensors of shape `[B, S - 1]`, in which column `i` is about token `i + 1`. They are differentiable.
    """
    require("token_logps", TENSOR, input_ids=input_ids)
    require("token_logps", OPTIONAL_TENSOR, attention_mask=attention_mask, labels=labels)
    if input_ids.ndim != 2:
        raise ValueError(f"token_logps: input_ids must have shape [B, S], but has shape {list(input_ids.shape)}")
    for name, tensor in {"attention_mask": attention_mask, "labels": labels}.items():
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ValueError(
                f"token_logps: {name} must have shape {list(input_ids.shape)} like input_ids, "
                f"but has shape {list(tensor.shape)}"
            )
    import_host("transformers")
    from arcweld.integrations._transformers import families, logps

    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **model_inputs}
    target = logps.next_tokens(input_ids if labels is None else labels, attention_mask)
    options = {"temperature": temperature, "entropy": entropy, "argmax": argmax, "recompute": recompute}
    return logps.score(model, families.unwrap("token_logps", model), inputs, target, options)
