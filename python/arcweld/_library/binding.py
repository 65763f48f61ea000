"""Calls the C++ functions in `bindings/`, which read their arguments by name."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from arcweld._library.declaration import Args
from arcweld._modes import is_portable_forced
from arcweld._native import native

CONSTANTS: dict[str, int] = {str(name): value for name, value in native.constants().items()}
_MOST_GUESSED_BYTES = 2**23  # A wrong guess is allocated for a moment.


@cache
def bind(function: str, names: tuple[str, ...]) -> Callable[..., int | None]:
    """Takes a workspace or None, the CPU's threads, whether to be portable, and a value for each name.

    Unless it gets a workspace of just its size, a function that needs one only checks, and returns the bytes.
    """
    bound: Callable[..., int | None] = native.bind_names(function, names)
    return bound


class NativeFunction:
    """Takes a value for each name, and finds the workspace itself. That lies on the device of the first."""

    def __init__(self, name: str, arguments: tuple[str, ...]) -> None:
        self.name, self.arguments = name, arguments
        self._bound = bind(name, arguments)
        # The last workspace's size, by the first argument's width. A right guess saves a call.
        self._last_bytes: dict[torch.Size, int | None] = {}

    def __call__(self, *values: Any) -> None:
        first, threads, is_portable = values[0], torch.get_num_threads(), is_portable_forced()
        # A function that takes no workspace may have None first.
        size = self._last_bytes.get(first.shape[-1:]) if self._last_bytes else None
        while True:
            workspace = None if size is None else first.new_empty(size, dtype=torch.uint8)
            if (size := self._bound(workspace, threads, is_portable, *values)) is None:
                return
            del workspace  # Before the right one is allocated.
            self._last_bytes[first.shape[-1:]] = size if size <= _MOST_GUESSED_BYTES else None


_native_function = cache(NativeFunction)


def call_native(function: str, args: Args) -> None:
    _native_function(function, tuple(args))(*args.values())


def check_native(function: str, args: Args) -> None:
    """Only checks the arguments, of a function that needs a workspace."""
    bind(function, tuple(args))(None, torch.get_num_threads(), is_portable_forced(), *args.values())
