"""Calls the C++ functions in `bindings/`, which read their arguments by name."""

from collections.abc import Callable
from functools import cache

import torch

from arcweld._library.declaration import Args
from arcweld._modes import is_portable_forced
from arcweld._native import native

CONSTANTS: dict[str, int] = {str(name): value for name, value in native.constants().items()}


@cache
def bind(function: str, names: tuple[str, ...]) -> Callable[..., int | None]:
    """Takes a workspace or None, the CPU's threads, whether to be portable, and a value for each name.

    Given None, a function that needs a workspace only checks its arguments, and returns the bytes.
    """
    bound: Callable[..., int | None] = native.bind_names(function, names)
    return bound


def call_native(function: str, args: Args) -> None:
    """A workspace lies on the device of the first argument."""
    bound = bind(function, tuple(args))
    values = (torch.get_num_threads(), is_portable_forced(), *args.values())
    if (needed := bound(None, *values)) is not None:
        first = next(iter(args.values()))
        bound(first.new_empty(needed, dtype=torch.uint8), *values)


def check_native(function: str, args: Args) -> None:
    """Only checks the arguments, of a function that needs a workspace."""
    bind(function, tuple(args))(None, torch.get_num_threads(), is_portable_forced(), *args.values())
