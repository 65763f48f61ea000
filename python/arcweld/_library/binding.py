"""Calls the C++ functions in `bindings/`, which read their arguments by name."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from arcweld._library.declaration import Args
from arcweld._modes import is_portable_forced
from arcweld._native import native

CONSTANTS: dict[str, int] = {str(name): value for name, value in native.constants().items()}
# The last workspace's size, by bound function and its first argument's width. A right guess saves a call.
_last_bytes: dict[Callable[..., int | None], dict[torch.Size, int | None]] = {}
_MOST_GUESSED_BYTES = 2**23  # A wrong guess is allocated for a moment.


@cache
def bind(function: str, names: tuple[str, ...]) -> Callable[..., int | None]:
    """Takes a workspace or None, the CPU's threads, whether to be portable, and a value for each name.

    Unless it gets a workspace of just its size, a function that needs one only checks, and returns the bytes.
    """
    bound: Callable[..., int | None] = native.bind_names(function, names)
    return bound


def call_native(function: str, args: Args) -> None:
    """A workspace lies on the device of the first argument."""
    bound = bind(function, tuple(args))
    values: tuple[Any, ...] = (torch.get_num_threads(), is_portable_forced(), *args.values())
    first, guesses = values[2], _last_bytes.get(bound)
    size = None if guesses is None else guesses.get(first.shape[-1:])
    while (size := bound(None if size is None else first.new_empty(size, dtype=torch.uint8), *values)) is not None:
        _last_bytes.setdefault(bound, {})[first.shape[-1:]] = size if size <= _MOST_GUESSED_BYTES else None


def check_native(function: str, args: Args) -> None:
    """Only checks the arguments, of a function that needs a workspace."""
    bind(function, tuple(args))(None, torch.get_num_threads(), is_portable_forced(), *args.values())
