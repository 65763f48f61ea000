"""Logits that are computed only if something needs them.

A model's own `forward` runs with a head that only notes its input. What the model then does to the "logits" is noted
too, so the scale and the soft cap are those that the model applies, whatever its config calls them. Its own loss
function runs as well, and the cross-entropy that it ends in becomes Arcweld's. Anything else gets real logits.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import arcweld
from arcweld._head.chunks import ROW_TILE
from arcweld.integrations._hosts import stop_at_bad_labels
from arcweld.integrations._transformers.guards import warn_of_fallback
from arcweld.integrations._transformers.head import Operands, Results, run_in_head, shadowed


class DeferredLogits:
    """`scale * head(hidden)`, or once there is a `cap`, `cap * tanh(scale * head(hidden))`, viewed as `shape`.

    Attributes:
        head: None if `hidden` is logits that exist already, which a loss then reads without a copy in fp32.
        compute: Makes the tensor in the host's way.
        recompute: For the head's op.
        is_recorded: Whether autograd was on when the host would have made the tensor.
    """

    def __init__(self, head: Any, hidden: Tensor, compute: Callable[[], Tensor], recompute: bool | None = None) -> None:
        self.head, self.hidden, self.compute, self.recompute = head, hidden, compute, recompute
        self.shape = hidden.shape if head is None else torch.Size((*hidden.shape[:-1], head.out_features))
        self.device, self.dtype = hidden.device, hidden.dtype
        self.is_recorded = torch.is_grad_enabled()
        self.scale = 1.0
        self.cap: float | None = None
        self.value: Tensor | None = None

    def options(self) -> dict[str, Any]:
        """The same function, as the ops take it."""
        return {"logit_scale": self.scale * (self.cap or 1.0), "softcap": self.cap}

    def tensor(self, need: str | None = None) -> Tensor:
        if self.value is None:
            if self.is_recorded and not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled():
                raise RuntimeError(
                    "Logits that Arcweld hasn't computed went into a torch.autograd.Function, which would give them no "
                    "gradient: pass keep_logits=True to apply"
                )
            if need is not None and self.head is not None:
                warn_of_fallback("the head", f"the model's logits go through {need}")
            with torch.set_grad_enabled(self.is_recorded):
                self.value = self.compute()
        return self.value

    def _then(self, step: Callable[[Tensor], Tensor], **changes: Any) -> Any:
        if self.value is not None or self.is_recorded != torch.is_grad_enabled():
            return step(self.tensor("another mode of autograd"))
        new = DeferredLogits(self.head, self.hidden, lambda: step(self.tensor()), self.recompute)
        state = {"shape": self.shape, "dtype": self.dtype, "scale": self.scale, "cap": self.cap}
        for name, value in (state | changes).items():
            setattr(new, name, value)
        return new

    def _scaled(self, operation: Any, number: Any) -> Any:
        if not isinstance(number, int | float) or number <= 0:
            return operation(self.tensor(f"{operation.__name__} by a {type(number).__name__}"), number)
        name, value = ("scale", self.scale) if self.cap is None else ("cap", self.cap)
        return self._then(lambda logits: operation(logits, number), **{name: operation(value, number)})

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(operator.truediv, divisor)

    def tanh(self) -> Any:
        return self._then(torch.tanh, cap=1.0) if self.cap is None else self.tensor("a second tanh").tanh()

    def __getitem__(self, index: Any) -> Any:
        is_of_tokens = isinstance(index, tuple) and len(index) > 1 and isinstance(index[-1], slice)
        if not is_of_tokens or index[-1] != slice(None) or len(self.shape) != self.hidden.ndim:
            return self.tensor("indexing")[index]
        hidden = self.hidden[index]
        shape = torch.Size((*hidden.shape[:-1], self.shape[-1]))
        return self._then(lambda logits: logits[index], hidden=hidden, shape=shape)

    def view(self, *shape: Any) -> Any:
        if shape != (-1, self.shape[-1]):
            return self.tensor("view").view(*shape)
        rows = torch.Size((self.shape[:-1].numel(), shape[-1]))
        return self._then(lambda logits: logits.view(shape), shape=rows)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self._then(lambda logits: logits.to(*args, **kwargs))

    def _cross_entropy(self, target: Tensor, **options: Any) -> Any:
        """`torch.nn.functional.cross_entropy`, or None for a call that the ops don't serve."""
        used = {name: options.pop(name) for name in ("ignore_index", "reduction", "label_smoothing") if name in options}
        is_usual = len(self.shape) == 2 and target.shape == self.shape[:1] and target.dtype == torch.int64
        is_pending = self.value is None and self.is_recorded == torch.is_grad_enabled()
        if not is_pending or not is_usual or any(value is not None for value in options.values()):
            return None

        def op(head: Operands) -> Results:
            labels = target.to(head.hidden.device).reshape(head.hidden.shape[:-1])
            settings: dict[str, Any] = used | self.options() | {"recompute": self.recompute}
            if self.recompute is None and not head.weight.requires_grad:
                # The logits are a checkpointed step's peak, and a frozen head's chunks have no total to add to.
                settings["max_kept_tokens"] = max(-(-labels.numel() // (2 * ROW_TILE)), 1) * ROW_TILE
            return (arcweld.linear_cross_entropy(head.hidden, head.weight, labels, head.bias, **settings),)

        if self.head is None:
            loss = arcweld.cross_entropy(self.hidden, target.reshape(self.hidden.shape[:-1]), **used, **self.options())
        else:
            # A model with experts adds its router's loss in place, and FSDP2 may have hooked this tensor.
            loss = run_in_head(self.head, self.hidden, op)[0].clone()
        stop_at_bad_labels(target, self.shape[-1], used.get("ignore_index", -100))
        return loss.flatten() if loss.ndim else loss

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is nn.functional.cross_entropy and len(args) == 2:
            loss = args[0]._cross_entropy(args[1], **kwargs)
            if loss is not None:
                return loss
        args, kwargs = tree_map_only(cls, lambda logits: logits.tensor(function.__name__), (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor(name), name)

    # Last, since it hides the type in this class's annotations.
    def float(self) -> Any:
        return self._then(Tensor.float, dtype=torch.float32)


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda logits, *args: getattr(logits.tensor(name.strip("_")), name)(*args)


# Python looks for operators in the class alone.
_OPERATORS = "add radd sub rsub rtruediv pow neg matmul eq ne lt le gt ge setitem len iter"
for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))


def defer(head: Any, hidden: Tensor, recompute: bool | None) -> DeferredLogits:
    return DeferredLogits(head, hidden, lambda: head(hidden), recompute)


class DeferringHead:
    """Stands in for a head while code that Arcweld hasn't rewritten runs."""

    def __init__(self, head: nn.Module, recompute: bool | None = None) -> None:
        self._head, self._recompute = head, recompute
        self.autocast_dtype: torch.dtype | None = None

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        # Accelerate's autocast ends with the model's `forward`, which may be before the head's op runs.
        device = hidden.device.type
        self.autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return defer(self._head, hidden, self._recompute)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def inside(self, model: nn.Module) -> AbstractContextManager[None]:
        owner, _, name = path_to(self._head, model).rpartition(".")
        return shadowed(model.get_submodule(owner), name, self)


def path_to(head: nn.Module, model: nn.Module) -> str:
    return str(next(path for path, module in model.named_modules() if module is head))
