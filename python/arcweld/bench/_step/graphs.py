"""A whole step as one CUDA graph."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from arcweld.bench._clock import Action, Clock


def captured(step: Action, clock: Clock) -> Action:
    """A step that waits for the GPU raises before the capture, since a failed one would spoil the later rows."""

    def warm_up() -> None:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)

    return clock.capture(step, warm_up)


@contextmanager
def fixed_masks(model: Any) -> Iterator[None]:
    """Attention keeps its first step's masks, which are usually None.

    During a capture transformers can't look at the batch, and would build dense masks, for a slower attention.
    """
    source = sys.modules[type(model).__module__]
    with ExitStack() as stack:
        for name in [name for name in vars(source) if re.fullmatch(r"create_\w+_mask", name)]:
            stack.enter_context(mock.patch.object(source, name, _once(getattr(source, name))))
        yield


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    def first_result(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return first_result
