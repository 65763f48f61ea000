"""Which calls may skip PyTorch's dispatcher, which takes as long as a launch."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from arcweld._library.binding import bind
from arcweld._library.declaration import Args, Declaration
from arcweld._modes import is_checked, is_portable_forced

# A subclass may have no memory of its own, or a collective still on its way there.
PLAIN = frozenset((Tensor, torch.nn.Parameter))
# What the binding raises before it launches anything. That is how a tensor that `lacks_memory` shows, at no cost.
REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def is_transformed() -> bool:
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def is_recorded(*inputs: Tensor | None) -> bool:
    """Whether autograd records an eager call that is differentiable in these."""
    return torch.is_grad_enabled() and _any_requires_grad(*inputs) and not torch.is_inference_mode_enabled()


def is_plain_call(args: Args, declared: Declaration) -> bool:
    """Whether nothing watches or transforms the call, and each of its tensors is just what its memory holds."""
    if is_transformed() or _profiler_enabled():
        return False
    for tensor in declared.read_tensors(args):
        if tensor is not None and (type(tensor) not in PLAIN or tensor.is_neg()):
            return False
    return True


def lacks_memory(tensor: Tensor) -> bool:
    """True of meta tensors, and of the lazy zeros and batched gradients that autograd makes."""
    return tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor)


_SHORT_CUT = """
def {name}({arguments}):
    if not (is_transformed() or {needs_more}):
        try:
            function(None, get_num_threads(), is_portable_forced(), {arguments})
            return increment_version(({written},))
        except REFUSALS:
            pass
    return otherwise(dict({by_name}))
"""


def with_short_cut(
    declared: Declaration, otherwise: Callable[[Args], None], *, checks: bool, records: bool
) -> Callable[..., None]:
    """A function of a writing op's arguments that takes a plain call straight to C++, and any other to `otherwise`.

    It is `is_plain_call` unrolled: a dict and a loop would add a fifth to a decode op's time.
    """
    first, *others = declared.written
    needs_more = [f"{x} is not None and (type({x}) not in PLAIN or {x}.is_neg())" for x in declared.tensors]
    needs_more += ["is_checked()"] * checks + [f"{first} is not None and {first}.requires_grad"] * records
    source = _SHORT_CUT.format(
        name=declared.name,
        arguments=", ".join(declared.arguments),
        needs_more=" or ".join(needs_more),
        written=", ".join([first, *(f"{first} if {x} is None else {x}" for x in others)]),
        by_name=", ".join(f"{x}={x}" for x in declared.arguments),
    )
    scope = {
        "PLAIN": PLAIN,
        "REFUSALS": REFUSALS,
        "function": bind(declared.name, declared.arguments),
        "get_num_threads": torch.get_num_threads,
        "increment_version": torch._C._increment_version,
        "is_checked": is_checked,
        "is_portable_forced": is_portable_forced,
        "is_transformed": is_transformed,
        "otherwise": otherwise,
    }
    exec(compile(source, f"<arcweld.{declared.name}>", "exec"), scope)
    return cast(Callable[..., None], scope[declared.name])
