"""The two switches that change how every op runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_checked = ContextVar("arcweld_checked", default=False)
is_checked = _checked.get
_portable_from_environment = os.environ.get("ARCWELD_FORCE_PORTABLE", "0") not in ("", "0")
# One entry for each open `force_portable`. Shared by all threads, because autograd runs backward on its own.
_portable_requests: list[None] = []


@contextmanager
def checked() -> Iterator[None]:
    """Makes ops on a GPU raise `IndexError` for a bad index, as they do on the CPU, in this thread.

    Each call then synchronises with the device, so it can't be captured in a CUDA graph.
    """
    token = _checked.set(True)
    try:
        yield
    finally:
        _checked.reset(token)


@contextmanager
def force_portable() -> Iterator[None]:
    """Runs the portable CUDA kernels on Hopper too, in every thread. `ARCWELD_FORCE_PORTABLE=1` does so throughout."""
    _portable_requests.append(None)
    try:
        yield
    finally:
        _portable_requests.pop()


def is_portable_forced() -> bool:
    return _portable_from_environment or bool(_portable_requests)
