"""Logits that are never computed.

A model's own `forward` runs with a head that only notes its input. What the model then does to the "logits" is noted
too, so the scale and the soft cap are those that the model applies, whatever its config calls them.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from arcweld.integrations._transformers.patching import Overlay


class DeferredLogits:
    """`scale * head(hidden)`, or once there is a `cap`, `cap * tanh(scale * head(hidden))`."""

    def __init__(self, hidden: Tensor, scale: float = 1.0, cap: float | None = None) -> None:
        self.hidden, self._scale, self._cap = hidden, scale, cap

    def options(self) -> dict[str, Any]:
        """The same function, as the head's ops take it."""
        return {"logit_scale": self._scale * (self._cap or 1.0), "softcap": self._cap}

    def __mul__(self, factor: float) -> "DeferredLogits":
        if not isinstance(factor, int | float):
            _refuse(f"a product with a {type(factor).__name__}")
        if self._cap is None:
            return DeferredLogits(self.hidden, self._scale * factor)
        return DeferredLogits(self.hidden, self._scale, self._cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "DeferredLogits":
        return self * (1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self._cap is not None:
            _refuse("a second tanh")
        return DeferredLogits(self.hidden, self._scale, 1.0)

    def to(self, *_args: Any, **_kwargs: Any) -> "DeferredLogits":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> "DeferredLogits":
        if function is not torch.tanh:
            _refuse(function.__name__)
        logits: DeferredLogits = args[0]
        return logits.tanh()

    def __add__(self, _term: object) -> NoReturn:
        _refuse("a sum")

    def __getitem__(self, *_: object) -> NoReturn:
        _refuse("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_refusal(f".{name}"))

    __setitem__ = __getitem__
    contiguous = float = to


class DeferringHead(Overlay):
    """Stands in for the head while the model's `forward` runs."""

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        # Accelerate's autocast ends with the model's `forward`, which may be before the head's op runs.
        device = hidden.device.type
        self.autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return DeferredLogits(hidden)


def _refusal(operation: str) -> str:
    return f"Arcweld can scale and soft-cap logits without computing them, but this model's go through {operation}"


def _refuse(operation: str) -> NoReturn:
    raise ValueError(_refusal(operation))
