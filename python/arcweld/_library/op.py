"""Ops that return new tensors."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from arcweld._library.binding import call_native
from arcweld._library.declaration import Args, Declaration, reader
from arcweld._library.derivative import Derivative, Gradients, define_function, plain_apply
from arcweld._library.dispatch import Dispatcher
from arcweld._library.eager import REFUSALS, is_plain_call, is_recorded, lacks_memory
from arcweld._modes import is_checked

Allocator = Callable[[Args], Tensor | None]


def like(name: str) -> Allocator:
    """Allocates a contiguous tensor in the shape and dtype of an argument."""

    def allocate(args: Args) -> Tensor | None:
        tensor: Tensor | None = args[name]
        return None if tensor is None else torch.empty_like(tensor, memory_format=torch.contiguous_format)

    return allocate


def _run_instead(ctx: Any, _: Tensor, run: Callable[[], Tensor]) -> Tensor:
    ctx.set_materialize_grads(False)
    return run()


# Gives what its second argument computes, and hands that tensor's gradient to its first.
_stand_in_for = define_function("stand_in", _run_instead, lambda _, gradient: (gradient, None)).apply


class Op:
    """Is called with every argument by keyword. Returns its one result, or several by name.

    Args:
        schema: Its `Declaration`.
        results: Allocates each result, which is all that tracing needs. By default `grad_x` is `like("x")`. These take
            any shape: C++ refuses a wrong one by name.
        run: Fills the results. By default it is the C++ function of the op's name.
        compute: Takes the place of both, for an op that may find its results elsewhere. It adds them to `args`.
        check: What `checked()` adds on a GPU, given the op's name and a call that has run.
        backward: Its `Derivative`. Without one, differentiating the op raises.
        is_constant: Makes its results constants to autograd instead. `run` may then find gradients switched on.
        keep: Gives what backward gets under some names, in place of forward's own.
        differentiate: Stands between autograd and `backward.by_name`.
        saves_first: For an op with a `run`, no `check`, no `Scalar` and one result, which backward doesn't take: saves
            before it runs, as PyTorch's own ops do. Checkpointing stops at the last save, and so may skip the op.
        in_cuda_graphs: For an op that is tagged `cudagraph_unsafe`: the same op without that need, which takes its
            place when the compiler makes CUDA graphs.
    """

    def __init__(
        self,
        schema: str,
        *,
        results: Mapping[str, Allocator] = {},
        run: Callable[[Args], None] | None = None,
        compute: Callable[[Args], None] | None = None,
        check: Callable[[str, Args], None] | None = None,
        backward: "Op | None" = None,
        is_constant: bool = False,
        keep: Callable[[Args], Args] | None = None,
        differentiate: Callable[[Args], Args] | None = None,
        saves_first: bool = False,
        in_cuda_graphs: "Op | None" = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.declared: Declaration = Declaration(schema)
        name, names = self.declared.name, self.declared.results
        self.names = names
        """Of what `by_name` returns."""
        self._allocators = [
            (each, f"wants_{each}", results.get(each) or like(each.removeprefix("grad_"))) for each in names
        ]
        self._returned = itemgetter(*names)
        self._run = run or partial(call_native, name)
        self._compute, self._check, self._in_cuda_graphs = compute, check, in_cuda_graphs
        self._saves_first = saves_first
        self._derivative, inputs = None, () if is_constant else self.declared.tensors
        if backward is not None:
            differentiate = differentiate or backward.by_name
            self._derivative = Derivative(names, backward.declared, backward.names, differentiate, keep)
            inputs = self._derivative.inputs
        self._read_inputs = reader(inputs)
        function = define_function(name, self._forward, self._backward)
        self._record, self._record_plainly = function.apply, plain_apply(function)
        self._dispatcher = Dispatcher(
            self.declared,
            real=self._real,
            fake=self._fake,
            autograd=self._autograd_or_stand_in,
            backward=backward.declared if backward else None,
            tags=tags,
        )

    def __call__(self, **args: Any) -> Any:
        self.declared.require_types(args)
        return self._call(args) if len(self.declared.results) == 1 else self.by_name(args)

    def by_name(self, args: Args) -> Args:
        """The results, from arguments whose types are known to be right."""
        names, returned = self.declared.results, self._call(args)
        return {names[0]: returned} if len(names) == 1 else dict(zip(names, returned, strict=True))

    def _call(self, args: Args) -> Any:
        declared = self.declared
        if not is_plain_call(args, declared):
            return self._dispatcher(args)
        try:
            return self._call_plainly(dict(zip(declared.arguments, declared.read_arguments(args), strict=True)))
        except REFUSALS:
            # To try again for any other cause could repeat a collective.
            if not any(each is not None and lacks_memory(each) for each in declared.read_tensors(args)):
                raise
        return self._dispatcher(args)

    def _call_plainly(self, args: Args) -> Any:
        if (inputs := self._recorded_inputs(args)) is None:
            return self._real(args)
        if not self._saves_first:
            return self._record_plainly((args.copy(), partial(self._real, args)), *inputs)
        # Nothing watches the call, so the result can be filled once it has its history.
        result = self._record_plainly((args.copy(), partial(self._fake, args)), *inputs)
        torch._C._set_grad_enabled(False)
        try:
            self._run(args)
        finally:
            torch._C._set_grad_enabled(True)
        return result

    def _allocate(self, args: Args) -> None:
        for name, flag, allocate in self._allocators:
            args[name] = allocate(args) if args.get(flag, True) else None

    def _fake(self, args: Args) -> Any:
        self._allocate(args)
        return self._returned(args)

    def _stand_in(self, args: Args) -> Tensor:
        """Like the result, but it holds no memory."""
        like_result: Tensor = self._fake(dict(args))
        return like_result.new_empty(()).expand(like_result.shape)

    def _real(self, args: Args) -> Any:
        if self.declared.scalars:
            self.declared.read_scalars(args)
        if self._compute is None:
            self._allocate(args)
            self._run(args)
        else:
            self._compute(args)
        if self._check is not None and is_checked() and args[self.declared.tensors[0]].is_cuda:
            self._check(self.declared.label(args), args)
        return self._returned(args)

    def _autograd_or_stand_in(self, args: Args, below_autograd: Callable[[], Any]) -> Any:
        """Inductor's options are in force while it traces autograd, and not yet while Dynamo traces Python."""
        inductor = sys.modules.get("torch._inductor.config")
        if self._in_cuda_graphs is not None and inductor is not None and inductor.triton.cudagraphs:
            return self._in_cuda_graphs._dispatcher(args)
        return self._autograd(args, below_autograd)

    def _autograd(self, args: Args, below_autograd: Callable[[], Any]) -> Any:
        if (inputs := self._recorded_inputs(args)) is None:
            return below_autograd()
        if not self._saves_first:
            return self._record((args, below_autograd), *inputs)
        return _stand_in_for(self._record((args, partial(self._stand_in, args)), *inputs), below_autograd)

    def _recorded_inputs(self, args: Args) -> tuple[Tensor | None, ...] | None:
        """None unless autograd records the call."""
        inputs = self._read_inputs(args)
        return inputs if is_recorded(*inputs) else None

    def _forward(self, ctx: Any, call: tuple[Args, Callable[[], Any]], *_: Tensor | None) -> Any:
        args, below_autograd = call
        returned = below_autograd()
        if self._derivative is not None:
            results = (returned,) if len(self.declared.results) == 1 else returned
            args.update(zip(self.declared.results, results, strict=True))
            self._derivative.save(ctx, args, results)
        return returned

    def _backward(self, ctx: Any, *upstream: Tensor | None) -> Gradients:
        if self._derivative is None:
            raise RuntimeError(f"{self.declared.name} is not differentiable: Arcweld has no second derivatives")
        return None, *self._derivative.gradients(ctx, upstream, ctx.needs_input_grad[1:])
