"""Registers ops with PyTorch, and calls their C++ functions.

Ops go through `torch.library.Library`: `custom_op` costs three times as much host time for each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arcweld._arguments import SCHEMA_KINDS, require
from arcweld._modes import is_checked, is_portable_forced
from arcweld._native import native

_library = torch.library.Library("arcweld", "DEF")


def define_op(
    schema: str,
    *,
    allocate: Callable[..., Any],
    run: Callable[..., None] | None = None,
    compute: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Defines `torch.ops.arcweld.<name>`.

    `allocate(*args)` makes the empty outputs, which is also all that tracing needs. `run(outputs, *args)` fills them.
    An op that may find its outputs elsewhere has `compute(*args)` in place of `run`, and returns them.
    Without `backward`, differentiating the op raises.
    """
    name, op = _define(schema, tags)

    def real(*args: Any) -> Any:
        assert run is not None
        outputs = allocate(*args)
        run(outputs, *args)
        return outputs

    def fake(*args: Any) -> Any:
        _require_one_device(name, op, args)
        return allocate(*args)

    def refuse_backward(*_: Any) -> None:
        raise RuntimeError(f"{name} is not differentiable: Arcweld has no second derivatives")

    _library.impl(name, compute or real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"arcweld::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"arcweld::{name}", backward or refuse_backward, setup_context=setup_context, lib=_library
    )
    return op


def define_writing_op(schema: str, *, check_indices: Callable[..., None] | None = None) -> Callable[..., None]:
    """Defines `torch.ops.arcweld.<name>`, which only writes to its `Tensor(a!)` arguments, and returns its caller.

    Such an op has no gradient and no workspace, and takes microseconds. So unless something is tracing, the call goes
    straight to C++, and Python looks at the arguments only if the binding refuses them.
    `check_indices(*args)` is what `checked()` adds on a GPU.
    """
    name, op = _define(schema)
    function = getattr(native, name)
    parameters = op._schema.arguments
    written = [index for index, each in enumerate(parameters) if each.alias_info is not None]

    def launch(*args: Any) -> None:
        try:
            if check_indices is not None and is_checked() and args[0].is_cuda:
                check_indices(*args)
            function(torch.get_num_threads(), is_portable_forced(), *args)
        except TypeError:
            for parameter, value in zip(parameters, args, strict=True):
                require(name, SCHEMA_KINDS[str(parameter.type)], **{parameter.name: value})
            raise
        except RuntimeError:  # DLPack has no meta device.
            _require_one_device(name, op, args)
            raise
        torch._C._increment_version([args[index] for index in written if args[index] is not None])

    def call(*args: Any) -> None:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or args[0].is_meta
        (op if is_traced else launch)(*args)

    _library.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"arcweld::{name}", lambda *args: _require_one_device(name, op, args), lib=_library)
    return call


def call_native(name: str, *arguments: Any) -> None:
    """Calls the C++ function `name`, which needs no workspace."""
    getattr(native, name)(torch.get_num_threads(), is_portable_forced(), *arguments)


def prepare_call(name: str, *arguments: Any) -> Callable[[], None]:
    """Has the C++ function `name` check its arguments, and returns the call that runs it in a new workspace."""
    function = getattr(native, name)
    args = (torch.get_num_threads(), is_portable_forced(), *arguments)
    workspace_bytes = function(None, *args)
    return lambda: function(arguments[0].new_empty(workspace_bytes, dtype=torch.uint8), *args)


def allocate_like(tensor: Tensor, *_: Any) -> Tensor:
    """A contiguous tensor. As an op's `allocate`, it gives a result in the shape and dtype of the first argument."""
    return tensor.new_empty(tensor.shape)


def allocate_gradient(tensor: Tensor | None, is_wanted: bool) -> Tensor | None:
    return allocate_like(tensor) if is_wanted and tensor is not None else None


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The `setup_context` of an op whose backward takes all of its arguments."""
    save_arguments(ctx, *inputs)


def save_arguments(ctx: Any, *arguments: Any) -> None:
    """Keeps tensors and other values for backward, where `restore_arguments` gives them back in order."""
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in arguments))
    ctx.other_arguments = [None if isinstance(value, Tensor) else value for value in arguments]


def restore_arguments(ctx: Any) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.other_arguments, strict=True)
    return tuple(other if tensor is None else tensor for tensor, other in pairs)


def _define(schema: str, tags: tuple[torch.Tag, ...] = ()) -> tuple[str, torch._ops.OpOverload]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags))
    return name, getattr(torch.ops.arcweld, name).default


def _require_one_device(op_name: str, op: Any, args: tuple[Any, ...]) -> None:
    """One meta tensor sends a whole call to the fake, where the C++ checks can't see the mix."""
    named = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=True))
    op_name = named.get("op", op_name)  # An op that serves several public functions is told which.
    (first_name, first), *others = ((name, value) for name, value in named.items() if isinstance(value, Tensor))
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{op_name}: {name} must be on {first.device} like {first_name}, but is on {tensor.device}"
            )
