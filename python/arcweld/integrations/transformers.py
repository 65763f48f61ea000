"""Arcweld's kernels in Hugging Face transformers models."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from arcweld._arguments import BOOL, OPTIONAL_TENSOR, TENSOR, optional, require
from arcweld._dense.precisions import check_precision
from arcweld._softmax.tokens import TokenStats
from arcweld.integrations._hosts import import_host

__all__ = ["Report", "apply", "remove", "restore_module", "token_logps"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `apply` did. Modules go by their names in the transformers model, whose own name is "".

    Those of a trainer's other models start with "ref_model" or "teacher_model", and then any teacher's key.

    Attributes:
        replaced: The modules that now run on Arcweld, by part: "loss", "linear", "norm", "residual", "activation",
            "rotary", "experts" and "delta_rule". Parts that the model lacks are absent.
        skipped: The modules of those parts that were left as they are, wholly or in part, each with the reason.
        fp8: The modules of "linear" whose products run in FP8.
    """

    replaced: Mapping[str, tuple[str, ...]]
    skipped: Mapping[str, str]
    fp8: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = ", ".join(f"{part} × {len(names)}" for part, names in self.replaced.items())
        lines = [f"Replaced {counts or 'nothing'}"]
        if self.fp8:
            lines.append(f"FP8 in {len(self.fp8)} of {len(self.replaced['linear'])} linear layers")
        for reason in dict.fromkeys(self.skipped.values()):
            first, *others = (name for name, why in self.skipped.items() if why == reason)
            lines.append(f"Skipped {first or 'the loss'}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)


def apply(
    model: Any, *, keep_logits: bool | None = None, recompute: bool | None = None, precision: str | None = None
) -> Report:
    """Speeds up this one model, in place. It then does what it did, up to rounding, and its state dict is the same.

    Each module whose behaviour Arcweld knows is replaced, and the others are skipped. A second call looks again, and
    sets the options anew.

    Args:
        model: Any transformers model, a wrapper around one, or a trainer, which stands for all its models.
        keep_logits: Whether a call with `labels` computes and returns logits. By default it does in evaluation mode,
            and in training mode `logits` is None. A call without `labels` always does.
        recompute: As for `arcweld.linear_cross_entropy`.
        precision: "fp8" runs the dense layers whose widths are multiples of 16 in E4M3, which changes the results by
            more than rounding. Without Hopper that is emulated slowly, and warns.

    Raises:
        ValueError: Nothing could be replaced.
    """
    require("apply", optional(BOOL), keep_logits=keep_logits, recompute=recompute)
    check_precision("apply", precision)
    import_host("transformers")
    from arcweld.integrations._transformers import guards, linear, references, select, trainers
    from arcweld.integrations._transformers.precision import is_emulated, try_fp8

    replaced: dict[str, tuple[str, ...]] = {}
    fp8: dict[str, bool] = {}  # Whether each is emulated.
    skipped, obstacle = {}, trainers.loss_obstacle(model) if keep_logits is None else None
    for prefix, each in trainers.models_of("apply", model).items():
        for own_name, outcome in select.patch_model(
            each, keep_logits=keep_logits, recompute=recompute, loss_obstacle=obstacle
        ):
            name = f"{prefix}.{own_name}".strip(".")
            if precision is not None and outcome == "linear" and try_fp8(each, own_name):
                fp8[name] = is_emulated(each, own_name)
            if isinstance(outcome, str):
                replaced[outcome] = (*replaced.get(outcome, ()), name)
            else:
                skipped[name] = str(outcome)
    report = Report(replaced=replaced, skipped=skipped, fp8=tuple(fp8))
    if not replaced:
        raise ValueError(f"apply: this {type(model).__name__} has no part that Arcweld can run\n{report}")
    if precision is not None and not fp8:
        warnings.warn("apply: no layer of this model can run in FP8", stacklevel=2)
    if any(fp8.values()):
        warnings.warn("apply: FP8 needs a Hopper GPU, and is emulated slowly where this model is now", stacklevel=2)
    guards.forget_warnings((linear.LINEAR_LAYER, reason) for reason in skipped.values())
    references.keep_references_in_step()
    return report


def remove(model: Any) -> None:
    """Undoes `apply`, for a model, a wrapper around one, or a trainer. A plain model stays as it is."""
    import_host("transformers")
    from arcweld.integrations._transformers import select, trainers

    for each in trainers.models_of("remove", model).values():
        select.unpatch_model(each)


def restore_module(host: type[nn.Module]) -> nn.Module:
    """What the pickle of a patched module calls: an empty `host`, which is patched anew once it has its state."""
    from arcweld.integrations._transformers import references, select

    references.keep_references_in_step()
    return select.restore_module(host)


def token_logps(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = True,
    argmax: bool = False,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    top_k: int = 0,
    mean_logit: bool = False,
    collision: bool = False,
    recompute: bool | None = None,
    **model_inputs: Any,
) -> TokenStats:
    """Each next token's statistics under any causal LM, without its logits. The model needn't have had `apply`.

    No other thread may call the model meanwhile. The options that aren't listed are `arcweld.linear_token_stats`'s.

    Args:
        model: A transformers model with an LM head, or a wrapper around one.
        input_ids: `[B, S]`.
        attention_mask: `[B, S]`. A token is ignored if it, or the one before it, has a 0 here.
        labels: `[B, S]`, not shifted: the tokens to score, with -100 for those to ignore. By default `input_ids`.
        shift_labels: `[B, S]`, in place of `labels`: the token that follows each position. Every one is scored.
        ids: `[B, S - 1, K]` like the results, or `[B, S, K]` like the labels, and then shifted with them.
        support: Likewise.
        model_inputs: Passed to the model. Where `position_ids` restart, a document's first token is ignored.

    Returns:
        Differentiable tensors: `[B, S - 1]`, or `[B, S]` with `shift_labels`. Column `i` is about token `i + 1`.
    """
    require("token_logps", TENSOR, input_ids=input_ids)
    per_token = {"attention_mask": attention_mask, "labels": labels, "shift_labels": shift_labels}
    require("token_logps", OPTIONAL_TENSOR, **per_token, ids=ids, support=support)
    require("token_logps", optional(BOOL), recompute=recompute)
    if input_ids.ndim != 2:
        raise ValueError(f"token_logps: input_ids must have shape [B, S], but has shape {list(input_ids.shape)}")
    for name, tensor in per_token.items():
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ValueError(
                f"token_logps: {name} must have shape {list(input_ids.shape)} like input_ids, "
                f"but has shape {list(tensor.shape)}"
            )
    import_host("transformers")
    from arcweld.integrations._transformers import logps, select

    inner = select.unwrap("token_logps", model)
    logps.require_spelling(inner, model_inputs, inspect.signature(token_logps).parameters)
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **model_inputs}
    if (target := shift_labels) is None:
        tokens = input_ids if labels is None else labels
        target = logps.next_tokens(tokens, attention_mask, model_inputs.get("position_ids"))
    options: dict[str, Any] = {"temperature": temperature, "entropy": entropy, "argmax": argmax, "top_k": top_k}
    options |= {"mean_logit": mean_logit, "collision": collision}
    for name, lists in {"ids": ids, "support": support}.items():
        options[name] = None if lists is None else logps.lists_for(name, lists, target, input_ids.shape)
    return logps.score(model, inner, inputs, target, recompute, **options)
