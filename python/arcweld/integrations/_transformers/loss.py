"""The patch for a causal LM's `forward`. It runs transformers' own, with stand-ins for the head and the loss."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

import arcweld
from arcweld.integrations._transformers.head import Operands, head_obstacle, run_in_head
from arcweld.integrations._transformers.logits import DeferredLogits
from arcweld.integrations._transformers.patching import Forward, Overlay, Patch


def configure(model: Any, *, keep_logits: bool | None, recompute: bool) -> None:
    model._arcweld_keep_logits, model._arcweld_recompute = keep_logits, recompute


def _loss_obstacle(model: Any) -> str | None:
    return None if model.loss_function is ForCausalLMLoss else "it has a loss_function of its own"


def require_logit_free(model: Any) -> None:
    """Asked again at each call, since PEFT or the user may change the model after `apply`."""
    if obstacle := _loss_obstacle(model) or head_obstacle(model.lm_head):
        raise ValueError(
            f"Arcweld can't compute the loss of this {type(model).__name__} without logits, because {obstacle}: "
            "call apply with keep_logits=True"
        )


def _loss(
    model: Any,
    logits: Tensor | DeferredLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`ForCausalLMLoss`."""
    target = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels

    def beside(rows: Tensor) -> dict[str, Any]:
        count = num_items_in_batch
        divisor = count.to(rows.device) if isinstance(count, Tensor) else count
        return {"target": target.to(rows.device).reshape(rows.shape[:-1]), "divisor": divisor}

    if isinstance(logits, Tensor):
        return arcweld.cross_entropy(logits, ignore_index=ignore_index, **beside(logits))
    options = {"ignore_index": ignore_index, "recompute": model._arcweld_recompute, **logits.options()}

    def op(head: Operands) -> Tensor:
        return arcweld.linear_cross_entropy(head.hidden, head.weight, bias=head.bias, **beside(head.hidden), **options)

    # A model with experts adds its router's loss in place, and FSDP2 may have hooked this tensor.
    return run_in_head(model.lm_head, logits.hidden, op).clone()


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(value for value in output if not isinstance(value, DeferredLogits))
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def _causal_lm(host: Forward) -> Forward:
    position = list(inspect.signature(host).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        keeps_logits = not self.training if self._arcweld_keep_logits is None else self._arcweld_keep_logits
        if labels is None or (keeps_logits and _loss_obstacle(self)):
            return host(self, *args, **kwargs)
        if keeps_logits:
            return host(Overlay(self, loss_function=partial(_loss, self)), *args, **kwargs)
        require_logit_free(self)
        model = Overlay(self, lm_head=DeferredLogits, loss_function=partial(_loss, self))
        return _without_logits(host(model, *args, **kwargs))

    return forward


LOSS = Patch("loss", _causal_lm, hooks=("lm_head", "loss_function"), obstacle=_loss_obstacle)
