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

    Its results are `grad_<argument>`. An argument that has none there gets no gradient.
    """

    def __init__(
        self,
        results: Sequence[str],
        backward: Declaration,
        differentiate: Callable[[Args], Args],
        keep: Callable[[Args], Args] | None = None,
    ) -> None:
        self.inputs = tuple(name.removeprefix("grad_") for name in backward.results)
        self._upstream = tuple(f"grad_{name}" if f"grad_{name}" in backward.arguments else None for name in results)
        self._saved = tuple(name for name in backward.arguments if not name.startswith(("grad_", "wants_grad_")))
        self._gradients = backward.results
        self._differentiate, self._keep = differentiate, keep

    def save(self, ctx: Any, args: Args, results: Sequence[Tensor | None]) -> None:
        """`args` include the results."""
        ctx.set_materialize_grads(False)
        pairs = zip(results, self._upstream, strict=True)
        ctx.mark_non_differentiable(*(result for result, name in pairs if name is None and result is not None))
        if self._keep is not None:
            args = args | self._keep(args)
        ctx.others = {name: args.get(name) for name in self._saved}
        ctx.tensor_names = [name for name, value in ctx.others.items() if isinstance(value, Tensor)]
        tensors = [(name, ctx.others.pop(name)) for name in ctx.tensor_names]
        # One that gets no gradient mustn't keep its own history alive.
        ctx.save_for_backward(
            *(x.detach() if x.grad_fn is not None and name not in self.inputs else x for name, x in tensors)
        )

    def gradients(self, ctx: Any, upstream: Gradients, needed: Sequence[bool]) -> Gradients:
        """One for each of `inputs`, as in `needed`."""
        arrived = {name: gradient for name, gradient in zip(self._upstream, upstream, strict=True) if name is not None}
        if all(gradient is None for gradient in arrived.values()):
            return (None,) * len(self.inputs)
        args = ctx.others | arrived
        args.update(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        args.update((f"wants_{name}", is_needed) for name, is_needed in zip(self._gradients, needed, strict=True))
        results = self._differentiate(args)
        return tuple(results[name] for name in self._gradients)


def define_function(name: str, forward: Callable[..., Any], backward: Callable[..., Gradients]) -> Callable[..., Any]:
    """The `apply` of a new `autograd.Function`, which graphs and profiles show under the op's name."""
    # Compiled autograd can't trace a static method that is a bound one.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *args: backward(*args))}
    function: Any = type(f"Arcweld{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = function.apply
    return apply
