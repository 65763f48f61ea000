"""Links an op to its backward op, by the names in their declarations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arcweld._library.declaration import Args, Declaration

Gradients = tuple[Tensor | None, ...]


class Derivative:
    """Each argument of the backward op is one of these:

    - `grad_<result>`, the gradient that arrives for a result. A result that has none here isn't differentiable.
    - `wants_grad_<argument>`, whether that argument needs a gradient.
    - Any other name: forward's argument or result, which is saved. It is None if forward has no such name.

    `gradients` are its results, each `grad_<argument>`. An argument that has none there gets no gradient.
    """

    def __init__(
        self,
        results: Sequence[str],
        backward: Declaration,
        gradients: Sequence[str],
        differentiate: Callable[[Args], Args],
        keep: Callable[[Args], Args] | None = None,
    ) -> None:
        self.inputs = tuple(name.removeprefix("grad_") for name in gradients)
        upstream = {index: f"grad_{name}" for index, name in enumerate(results)}
        self._upstream = {name: index for index, name in upstream.items() if name in backward.arguments}
        self._constants = tuple(index for index, name in upstream.items() if name not in backward.arguments)
        kept = [name for name in backward.arguments if not name.startswith(("grad_", "wants_grad_"))]
        self._tensors = [name for name in kept if name in backward.tensors]
        self._others = [name for name in kept if name not in backward.tensors]
        self._detached = [name for name in self._tensors if name not in self.inputs]
        self._gradients, self._wants = gradients, tuple(f"wants_{name}" for name in gradients)
        self._differentiate, self._keep = differentiate, keep

    def save(self, ctx: Any, args: Args, results: Sequence[Tensor | None]) -> None:
        """`args` include the results, and are used up."""
        ctx.set_materialize_grads(False)
        if self._constants:
            ctx.mark_non_differentiable(*[results[index] for index in self._constants if results[index] is not None])
        if self._keep is not None:
            args |= self._keep(args)
        # One that gets no gradient mustn't keep its own history alive.
        for name in self._detached:
            if (tensor := args.get(name)) is not None and tensor.grad_fn is not None:
                args[name] = tensor.detach()
        ctx.others = {name: args.get(name) for name in self._others}
        ctx.save_for_backward(*map(args.get, self._tensors))

    def gradients(self, ctx: Any, upstream: Gradients, needed: Sequence[bool]) -> Gradients:
        """One for each of `inputs`, as in `needed`."""
        args, has_arrived = ctx.others.copy(), False
        for name, index in self._upstream.items():
            args[name] = upstream[index]
            has_arrived |= upstream[index] is not None
        if not has_arrived:
            return (None,) * len(self.inputs)
        args.update(zip(self._tensors, ctx.saved_tensors, strict=True))
        args.update(zip(self._wants, needed, strict=True))
        results = self._differentiate(args)
        return tuple(map(results.__getitem__, self._gradients))


def define_function(name: str, forward: Callable[..., Any], backward: Callable[..., Gradients]) -> Any:
    """A new `autograd.Function`, which graphs and profiles show under the op's name."""
    # Compiled autograd can't trace a static method that is a bound one.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *args: backward(*args))}
    return type(f"Arcweld{name.title().replace('_', '')}", (torch.autograd.Function,), methods)


def plain_apply(function: Any) -> Callable[..., Any]:
    """Its `apply` without the wrapper in Python, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]
