"""Registers ops with PyTorch, and calls their C++ functions.

Ops go through `torch.library.Library`: `custom_op` costs three times as much host time for each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arcweld._modes import is_portable_forced
from arcweld._native import native

_library = torch.library.Library("arcweld", "DEF")


def define_op(
    schema: str,
    *,
    allocate: Callable[..., Any],
    run: Callable[..., None],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Defines `torch.ops.arcweld.<name>`.

    `allocate(*args)` makes the empty outputs, which is also all that tracing needs. `run(outputs, *args)` fills them.
    Without `backward`, differentiating the op raises.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    op: Callable[..., Any] = getattr(torch.ops.arcweld, name).default
    argument_names = [argument.name for argument in op._schema.arguments]  # type: ignore[attr-defined]

    def real(*args: Any) -> Any:
        outputs = allocate(*args)
        run(outputs, *args)
        return outputs

    def fake(*args: Any) -> Any:
        _require_one_device(name, dict(zip(argument_names, args, strict=True)))
        return allocate(*args)

    def refuse_backward(*_: Any) -> None:
        raise RuntimeError(f"{name} is not differentiable: Arcweld has no second derivatives")

    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"arcweld::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"arcweld::{name}", backward or refuse_backward, setup_context=setup_context, lib=_library
    )
    return op


def prepare_call(name: str, first: Tensor, *rest: Any) -> Callable[[], None]:
    """Has the C++ function `name` check its arguments, and returns the call that runs it in a new workspace."""
    function = getattr(native, name)
    args = (torch.get_num_threads(), is_portable_forced(), first, *rest)
    workspace_bytes = function(None, *args)
    return lambda: function(first.new_empty(workspace_bytes, dtype=torch.uint8), *args)


def _require_one_device(op: str, arguments: dict[str, Any]) -> None:
    """One meta tensor sends a whole call to the fake, where the C++ checks can't see the mix."""
    (first_name, first), *others = ((name, value) for name, value in arguments.items() if isinstance(value, Tensor))
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{op}: {name} must be on {first.device} like {first_name}, but is on {tensor.device}")
