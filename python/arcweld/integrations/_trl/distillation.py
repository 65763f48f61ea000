"""The distillation trainers' losses."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import arcweld
from arcweld._arguments import needs_gradient
from arcweld.integrations._trl.operands import are_served, leave_to_trl, whole_heads


def patch_head(recompute: bool | None, module: ModuleType) -> None:
    """This is the one caller of `ChunkedDivergenceFunction`. It reduces the loss, which saves the op two products."""
    if stand_in := _stand_in(module, "_chunked_divergence_loss", functools.partial(_from_hidden_states, recompute)):
        vars(module)["_chunked_divergence_loss"] = stand_in


def patch_loss(trainer: str, module: ModuleType) -> None:
    """GKD's and GOLD's only hook gets logits."""
    owner: Any = getattr(module, trainer, module)
    if stand_in := _stand_in(owner, "generalized_jsd_loss", _from_logits):
        owner.generalized_jsd_loss = staticmethod(stand_in)


def _stand_in(owner: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any] | None:
    """`ours` gets every argument by name, and returns None for a call that it doesn't serve."""
    original: Any = getattr(owner, name, None)
    if _defined_in(original) == __name__:
        original = original.__wrapped__
    if not _defined_in(original).startswith("trl."):
        leave_to_trl(f"something has removed or replaced {owner.__name__}.{name}")
        return None
    signature = inspect.signature(original)
    try:
        inspect.signature(ours).bind(**signature.parameters)
    except TypeError as error:
        leave_to_trl(f"this release's {owner.__name__}.{name} has other parameters: {error}")
        return None

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        result = ours(**call.arguments)
        return original(*args, **kwargs) if result is None else result

    return stand_in


def _defined_in(function: Any) -> str:
    """A wrapper may have copied `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _divergence(beta: float, temperature: float) -> dict[str, Any]:
    kind = {0.0: "forward_kl", 1.0: "reverse_kl"}.get(beta)
    options = {"kind": "jsd", "beta": beta} if kind is None else {"kind": kind}
    return options | {"temperature": temperature, "teacher_temperature": temperature}


def _divisor(count: Tensor | int | None, like: Tensor) -> Tensor | int | None:
    return count.to(like.device) if isinstance(count, Tensor) else count


def _from_hidden_states(
    recompute: bool | None,
    *,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_final_logit_softcapping: float | None,
    completion_mask: Tensor,
    beta: float,
    temperature: float,
    num_items_in_batch: Tensor | int | None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The loss, the sum of the student's entropies, and the number of tokens."""
    hidden, teacher_hidden, mask = student_hidden_states, teacher_hidden_states, completion_mask != 0
    if not are_served(hidden, teacher_hidden):
        return None
    student = hidden, student_lm_head_weight, student_lm_head_bias
    teacher = teacher_hidden, teacher_lm_head_weight, teacher_lm_head_bias
    with whole_heads(student, teacher) as (weight, bias, teacher_weight, teacher_bias):
        result = arcweld.linear_distill_loss(
            hidden,
            weight,
            teacher_hidden,
            teacher_weight,
            bias,
            teacher_bias,
            **_divergence(beta, temperature),
            mask=mask,
            logit_scale=student_logit_scale,
            softcap=student_final_logit_softcapping,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_final_logit_softcapping,
            entropy=True,
            divisor=_divisor(num_items_in_batch, hidden),
            recompute=recompute,
        )
    assert result.entropy is not None
    return result.loss, result.entropy.detach().sum(), mask.sum()


def _from_logits(
    *,
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None,
    beta: float,
    temperature: float,
    reduction: str,
    num_items_in_batch: Tensor | int | None,
    logits_are_probs: bool = False,
) -> Tensor | None:
    divisor = _divisor(num_items_in_batch, student_logits)
    is_summed = divisor is not None or reduction in ("batchmean", "sum")
    if logits_are_probs or not is_summed or needs_gradient(teacher_logits):
        leave_to_trl("it takes probabilities, keeps or averages the vocabulary's terms, or trains its teacher")
        return None
    if not are_served(student_logits, teacher_logits):
        return None
    if divisor is None and reduction == "sum":
        divisor = 1
    elif divisor is None and labels is None:
        divisor = max(len(student_logits), 1)
    mask = None if labels is None else labels != -100
    options = _divergence(beta, temperature)
    return arcweld.distill_loss(student_logits, teacher_logits, **options, mask=mask, divisor=divisor)
