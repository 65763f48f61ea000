"""Gives the results of a direct call their history."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arcweld._dense.direct.admission import Tensors, are_dense, are_plain, may_go_direct
from arcweld._library.derivative import Gradients, define_function, plain_apply


class Backward(ABC):
    """A call's settings, which hold no tensor.

    Its node's inputs end with the residual, which gets the very gradient that arrives. The methods leave that one out.

    The node saves what the declared ops would, and in their order. So checkpointing may repeat a call the other way.
    """

    dtype: torch.dtype

    @abstractmethod
    def differentiate(self, saved: Sequence[Any], needs: Sequence[bool], upstream: Sequence[Any]) -> Tensors:
        """The inputs' gradients."""

    @abstractmethod
    def inputs(self, saved: Sequence[Any]) -> Tensors:
        """And then any other tensors that `repeat` takes."""

    @abstractmethod
    def repeat(self, *inputs: Any) -> Sequence[Tensor]:
        """Forward, by the declared ops."""

    def takes(self, saved: Sequence[Any], upstream: Tensors) -> bool:
        """A hook may have given back other tensors than were saved."""
        return upstream[0] is not None and may_go_direct(upstream[0], self.dtype) and are_dense(saved)


def define_node(name: str) -> Callable[..., Any]:
    """A function of a `Backward`, the results and what to save, as one tuple, and then of the inputs."""
    return plain_apply(define_function(name, _forward, _backward))


def _forward(ctx: Any, call: tuple[Backward, Any, Tensors], *_: Tensor | None) -> Any:
    ctx.settings, results, saved = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    return results


def _backward(ctx: Any, *upstream: Tensor | None) -> Gradients:
    if torch.compiler.is_dynamo_compiling():  # Compiled autograd has to call it as it is.
        return torch.compiler.disable(_backward)(ctx, *upstream)  # type: ignore[no-any-return]
    settings, saved, needs = ctx.settings, ctx.saved_tensors, ctx.needs_input_grad[1:-1]
    if not torch.is_grad_enabled() and settings.takes(saved, upstream) and are_plain(upstream):
        gradients = settings.differentiate(saved, needs, upstream)
    else:
        gradients = _differentiate_by_ops(settings, settings.inputs(saved), needs, upstream)
    return None, *gradients, upstream[0] if ctx.needs_input_grad[-1] else None


def _differentiate_by_ops(settings: Backward, inputs: Any, needs: Sequence[bool], upstream: Tensors) -> Tensors:
    """For a backward that is unusual though its forward wasn't, such as one that a mode watches or autograd records."""
    wanted = [index for index, is_needed in enumerate(needs) if is_needed]
    with torch.enable_grad():
        inputs = [_alias(each) if index in wanted else each for index, each in enumerate(inputs)]
        results = settings.repeat(*inputs)
    arrived = {result: each for result, each in zip(results, upstream, strict=True) if each is not None}
    if not arrived:
        return [None] * len(needs)
    leaves, is_recorded = [inputs[index] for index in wanted], torch.is_grad_enabled()
    found = torch.autograd.grad([*arrived], leaves, [*arrived.values()], create_graph=is_recorded, allow_unused=True)
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(needs))]


def _alias(tensor: Tensor) -> Tensor:
    """It has no hooks, and differs even if two inputs are one tensor. Compiled autograd may give one no history."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
