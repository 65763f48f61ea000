"""Ops that only write to their `Tensor(a!)` arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from arcweld._arguments import needs_gradient
from arcweld._library.binding import call_native
from arcweld._library.declaration import Args, Declaration
from arcweld._library.derivative import Derivative, Gradients, define_function
from arcweld._library.dispatch import AutogradKernel, Dispatcher
from arcweld._library.eager import with_short_cut
from arcweld._library.op import Op
from arcweld._modes import is_checked


def define_writing_op(
    schema: str, *, check: Callable[[str, Args], None] | None = None, backward: Op | None = None
) -> Callable[..., None]:
    """Returns a function of the op's arguments.

    Such an op has no workspace, and takes microseconds. So Python looks at the types of a plain call only if the
    binding refuses it.

    Args:
        schema: Its `Declaration`.
        check: What `checked()` adds on a GPU, given the op's name and a call that C++ hasn't seen yet.
        backward: That of an op that works in place, for which `grad_out` arrives.
    """
    declared = Declaration(schema)
    tensors, written = declared.tensors, declared.written

    def real(args: Args) -> None:
        declared.read_scalars(args)
        if check is not None and is_checked() and args[tensors[0]].is_cuda:
            check(declared.name, args)
        call_native(declared.name, args)
        _increment_version([args[name] for name in written if args[name] is not None])

    dispatcher = Dispatcher(
        declared,
        real=real,
        fake=lambda args: None,
        autograd=_define_autograd(declared, backward),
        backward=backward.declared if backward else None,
    )

    def dispatch(args: Args) -> None:
        declared.require_types(args)
        dispatcher(args)

    return with_short_cut(declared, dispatch, checks=check is not None, records=backward is not None)


def _define_autograd(declared: Declaration, backward: Op | None) -> AutogradKernel:
    """Dynamo can't trace `mark_dirty`, and doesn't look in here."""
    derivative = Derivative(["out"], backward.declared, backward.names, backward.by_name) if backward else None

    def mark_written(ctx: Any, tensor: Tensor, args: Args) -> Tensor:
        assert derivative is not None
        ctx.mark_dirty(tensor)
        derivative.save(ctx, args, [tensor])
        return tensor

    def differentiate(ctx: Any, grad_out: Tensor | None) -> Gradients:
        assert derivative is not None
        return *derivative.gradients(ctx, (grad_out,), [True]), None

    # Adds a write that has been made to the history of the tensor, and of the one that it is a view of.
    record = define_function(declared.name, mark_written, differentiate).apply

    def kernel(args: Args, below_autograd: Callable[[], None]) -> None:
        written = [args[name] for name in declared.written if args[name] is not None]
        is_recorded = derivative is not None and needs_gradient(*written)
        if is_recorded:
            _require_rewritable_history(f"{declared.name}: {declared.written[0]}", declared.name.rstrip("_"), *written)
        below_autograd()
        _increment_version(written)  # A wrapper counts its versions apart from the tensor in it.
        if is_recorded:
            record(*written, args)

    return kernel


def _require_rewritable_history(subject: str, out_of_place: str, tensor: Tensor) -> None:
    """PyTorch's rules for an in-place op, which `mark_dirty` would apply only after the write."""
    if (tensor if tensor._base is None else tensor._base).is_leaf:
        raise RuntimeError(f"{subject} must not be a leaf that requires grad, or a view of one: use {out_of_place}")
    autograd: Any = torch._C._autograd
    if tensor._base is not None and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT:
        raise RuntimeError(
            f"{subject} is a view that autograd can't follow in place, such as a result of split, chunk or unbind, "
            f"or one made with gradients off: take it by slicing, or use {out_of_place}"
        )
