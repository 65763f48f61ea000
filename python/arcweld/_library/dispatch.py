"""An op in PyTorch's dispatcher, which takes arguments by position.

Ops go through `torch.library.Library`: `custom_op` costs three times as much host time for each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor
from torch.autograd import forward_ad

from arcweld._info import build_info
from arcweld._library.declaration import Args, Declaration

_library = torch.library.Library("arcweld", "DEF")
_VERSION = build_info().version.replace(".", "_")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

Kernel = Callable[[Args], Any]
# Its second argument runs the op below autograd.
AutogradKernel = Callable[[Args, Callable[[], Any]], Any]


class Dispatcher:
    """Registers an op's kernels, and calls it.

    `torch.compile` would bake a number into its graph, and compile again for the next value. So an op with a `Scalar`
    has a second overload for numbers that vary. There a float travels as a tensor on the CPU, which `real` must read.
    A CUDA graph would replay the first value, so that overload stays outside those that the compiler makes.
    """

    def __init__(
        self,
        declared: Declaration,
        *,
        real: Kernel,
        fake: Kernel,
        autograd: AutogradKernel,
        backward: Declaration | None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self._declared = declared
        self._real, self._fake, self._autograd = real, fake, autograd
        # The compiler's disk cache knows an op by its name alone, yet holds the backward formula that it traced.
        digest = crc32((declared.schema + (backward.schema if backward else "")).encode())
        overload = f"{declared.name}.v{_VERSION}_{digest:08x}"
        signature = declared.schema.removeprefix(declared.name)
        constant = signature.replace("Scalar ", "float ").replace("Scalar? ", "float? ")
        self._constant = self._define(overload, constant, self._name, tags)
        if declared.scalars:
            floats = "".join(f", Tensor? varying_{name}" for name in declared.scalars)
            varying = signature.replace(") ->", f"{floats}) ->")
            tags = (*tags, torch.Tag.cudagraph_unsafe)
            self._varying = self._define(f"{overload}_varying", varying, self._name_varying, tags)

    def __call__(self, args: Args) -> Any:
        declared = self._declared
        if not any(_varies(args[name]) for name in declared.scalars):
            return self._constant(*[args[name] for name in declared.arguments])
        split = {name: _split(args[name]) for name in declared.scalars}
        values = [split[name][0] if name in split else args[name] for name in declared.arguments]
        return self._varying(*values, *[tensor for _, tensor in split.values()])

    def _name(self, values: tuple[Any, ...]) -> Args:
        return dict(zip(self._declared.arguments, values, strict=False))

    def _name_varying(self, values: tuple[Any, ...]) -> Args:
        """A varying float's tensor stands in for it."""
        tensors = zip(self._declared.scalars, values[len(self._declared.arguments) :], strict=True)
        return self._name(values) | {name: tensor for name, tensor in tensors if tensor is not None}

    def _define(
        self, name: str, signature: str, named: Callable[[tuple[Any, ...]], Args], tags: tuple[torch.Tag, ...]
    ) -> torch._ops.OpOverload:
        declared = self._declared

        def real(*values: Any) -> Any:
            return self._real(named(values))

        def fake(*values: Any) -> Any:
            args = named(values)
            declared.require_one_device(args)
            return self._fake(args)

        def below_autograd(keys: torch.DispatchKeySet, values: tuple[Any, ...]) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *values)

        def autograd(keys: torch.DispatchKeySet, *values: Any) -> Any:
            args = named(values)
            if forward_ad._current_level >= 0:
                _refuse_tangents(declared, args)
            return self._autograd(args, partial(below_autograd, keys, values))

        def negative(*values: Any) -> None:
            """PyTorch's own handling of lazily negated views needs an op to return the one tensor that it writes."""
            resolved = tuple(each.resolve_neg() if isinstance(each, Tensor) else each for each in values)
            op(*resolved)
            views, results = named(values), named(resolved)
            for written in declared.written:
                if results[written] is not views[written]:
                    views[written].copy_(results[written])

        _library.define(name + signature, tags=(*_TAGS, *tags))
        _library.impl(name, real, "CompositeExplicitAutograd")
        _library.impl(name, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(f"arcweld::{name}", fake, lib=_library)
        if declared.written:
            _library.impl(name, negative, "Negative")
        op: torch._ops.OpOverload = getattr(getattr(torch.ops.arcweld, declared.name), name.partition(".")[2])
        return op


def _varies(number: Any) -> bool:
    if isinstance(number, Tensor):  # As backward has it from forward.
        return True
    if number is None or not torch.compiler.is_dynamo_compiling():
        return isinstance(number, torch.SymInt)
    # Dynamo passes a symbol off as a plain number. This import takes longer than all of Arcweld's.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def _split(number: Any) -> tuple[Any, Tensor | None]:
    """A `Scalar`, and the tensor that overrides it."""
    if isinstance(number, Tensor):
        return 0.0, number
    if isinstance(number, float) and _varies(number):
        # Dynamo already has it in a tensor, and Inductor sees through this product to that.
        return 0.0, torch.ones((), dtype=torch.float64, device="cpu") * number
    return number, None


def _refuse_tangents(declared: Declaration, args: Args) -> None:
    for name in declared.tensors:
        if args[name] is not None and forward_ad.unpack_dual(args[name]).tangent is not None:
            raise NotImplementedError(
                f"{declared.label(args)}: {name} has a tangent, but Arcweld has no forward-mode derivatives"
            )
