"""The patch for a causal LM's `forward`, which runs with logits that are deferred."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils
from transformers.utils.generic import ModelOutput

from arcweld.integrations._transformers.guards import UNSERVED, Skip, is_served, origin, warn_of_fallback
from arcweld.integrations._transformers.head import head_obstacle, needs_output
from arcweld.integrations._transformers.logits import DeferredLogits, DeferringHead, defer, path_to
from arcweld.integrations._transformers.source import Forward, Source
from arcweld.integrations._transformers.swap import Patch, host_class


def set_options(model: Any, keep_logits: bool | None, recompute: bool | None) -> None:
    model._arcweld_keep_logits, model._arcweld_recompute = keep_logits, recompute


def get_options(model: Any) -> dict[str, bool | None]:
    return {name: vars(model).get(f"_arcweld_{name}") for name in ("keep_logits", "recompute")}


def forget_options(module: nn.Module) -> None:
    for name in get_options(module):
        vars(module).pop(f"_arcweld_{name}", None)


def plan_loss(model: Any) -> Patch | None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        return None
    if not isinstance(head := model.get_output_embeddings(), nn.Module):
        raise Skip("it has no single LM head")
    name = path_to(head, model).partition(".")[0]
    patch, function = _rewrite(host_class(model).forward, name)
    if cause := _loss_obstacle(model, function):
        raise Skip(cause)
    if get_options(model)["keep_logits"]:
        if function is not None:
            raise Skip("it keeps its logits, and doesn't pass them to loss_function")
    elif cause := _logits_obstacle(model, getattr(model, name)):
        raise Skip(f"it computes logits, because {cause}")
    return patch


def _loss_obstacle(model: Any, function: Any) -> str | None:
    """Other code might hand deferred logits to a kernel.

    `function` is the host's `forward` if that makes a `CrossEntropyLoss`, and None if it calls `loss_function`.
    """
    if origin(nn.functional.cross_entropy) != nn.functional.__name__:
        return "something has replaced PyTorch's cross_entropy"
    if function is not None:
        criterion = function.__globals__.get("CrossEntropyLoss", nn.CrossEntropyLoss)
        is_own = origin(getattr(criterion, "forward", None)) == nn.modules.loss.__name__
        return None if is_own else "something has replaced PyTorch's CrossEntropyLoss"
    loss = model.loss_function
    is_own = origin(loss) == origin(loss_utils.fixed_cross_entropy) == loss_utils.__name__
    return None if is_own and loss is loss_utils.ForCausalLMLoss else "it has a loss_function of its own"


def _logits_obstacle(model: Any, module: nn.Module) -> str | None:
    """`module` is the head, or holds it."""
    head = model.get_output_embeddings()
    if module is not head:
        names = path_to(head, module).split(".")
        if any(needs_output(module.get_submodule(".".join(names[:depth]))) for depth in range(len(names))):
            return "a module round its head has a hook or a wrapper that may need them"
    return head_obstacle(head)


def _call_head(function: Any, model: Any, labels: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    keep_logits, recompute = model._arcweld_keep_logits, model._arcweld_recompute
    if labels is None or (not model.training if keep_logits is None else keep_logits):
        return module(*args, **kwargs)
    head = model.get_output_embeddings()
    cause = _loss_obstacle(model, function) or _logits_obstacle(model, module)
    if cause is None and module is not head:
        with DeferringHead(head, recompute).inside(module):
            return module(*args, **kwargs)
    if cause is None and len(args) == 1 and not kwargs and is_served(args[0]):
        return defer(head, args[0], recompute)
    warn_of_fallback("the logits", cause or UNSERVED)
    return module(*args, **kwargs)


def _call_loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cause := _loss_obstacle(model, None):
        warn_of_fallback("the loss", cause)
        return model.loss_function(*args, **kwargs)
    logits, *others = args or (kwargs.pop("logits"),)
    # The mean over no tokens is 0, as it is in the ops.
    if isinstance(count := kwargs.get("num_items_in_batch"), Tensor):
        kwargs["num_items_in_batch"] = torch.where(count == 0, math.inf, count)
    elif count is not None and count == 0:
        kwargs["num_items_in_batch"] = math.inf
    deferred = DeferredLogits(None, logits, lambda: logits) if is_served(logits) else logits
    return model.loss_function(deferred, *others, **kwargs)


def _finish(classes: dict[type, type], labels: Any, output: Any) -> Any:
    """Takes the deferred logits out of what the model returns. Without labels they are some caller's, and stay."""
    if labels is None:
        return output
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, DeferredLogits) else each for each in output)
    if isinstance(output, ModelOutput) and isinstance(logits := getattr(output, "logits", None), DeferredLogits):
        fields = {name: value for name, value in output.items() if name != "logits"}
        if type(output) in classes:
            return classes[type(output)](**fields)
        return type(output)(**fields, logits=logits.tensor(f"a {type(output).__name__}"))
    return output.tensor("its result") if isinstance(output, DeferredLogits) else output


@functools.cache
def _without_logits(base: Any) -> type:
    """An output drops its Nones, so that the next tensor would take the logits' index. This one keeps their place."""

    def to_tuple(self: Any) -> tuple[Any, ...]:
        names = (field.name for field in dataclasses.fields(base))
        return tuple(getattr(self, name) for name in names if name == "logits" or getattr(self, name) is not None)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _restore_output, (base, dict(self))

    return type(base.__name__, (base,), {"to_tuple": to_tuple, "__reduce__": reduce, "__module__": __name__})


def _restore_output(base: type, fields: dict[str, Any]) -> Any:
    return _without_logits(base)(**fields)


@functools.cache
def _rewrite(forward: Forward, head: str) -> tuple[Patch, Forward | None]:
    source = Source(forward)
    code, scope = source.function.__code__, source.function.__globals__
    uses_loss_function = bool(source.replace("self.loss_function(...)", "FUSED(self, ...)", _call_loss))
    has_loss = uses_loss_function or "CrossEntropyLoss" in code.co_names
    function = None if uses_loss_function else source.function
    call_head = functools.partial(_call_head, function)
    calls = source.replace(f"self.{head}(...)", f"FUSED(self, labels, self.{head}, ...)", call_head)
    if not calls or not has_loss or "labels" not in code.co_varnames:
        raise Skip("its forward doesn't take a cross-entropy of its head's result")
    named = [scope.get(name) for name in code.co_names]
    classes = {each: _without_logits(each) for each in named if inspect.isclass(each) and issubclass(each, ModelOutput)}
    source.replace("return OUTPUT", "return FUSED(labels, OUTPUT)", functools.partial(_finish, classes))
    return Patch("loss", source.build()), function
