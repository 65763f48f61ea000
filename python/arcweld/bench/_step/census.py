"""The products and the attention in a model's step, found by running it on a few tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_TRACED_TOKENS = 8


@dataclass(frozen=True)
class Product:
    """`[rows, depth] @ [depth, width]`, the input's gradient and, if the weight is trained, the weight's."""

    rows: int
    depth: int
    width: int
    trained: bool
    is_head: bool = False

    @property
    def flops(self) -> int:
        return (3 if self.trained else 2) * 2 * self.rows * self.depth * self.width


@dataclass(frozen=True)
class Attention:
    """Both passes of causal attention."""

    sequences: int
    length: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int

    @property
    def flops(self) -> int:
        return 3 * self.sequences * self.length**2 * self.heads * (self.key_size + self.value_size)


Part = Product | Attention


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _WeightUses(TorchDispatchMode):
    """Counts the rows that each parameter multiplies. All experts are slices of one, so their rows add up."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._parameters = set(map(_storage, model.parameters()))
        self._head = _storage(model.get_output_embeddings().weight)
        self._rows: Counter[int] = Counter()
        # Holding the inputs keeps their addresses apart.
        self._first_operands: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            x, weight = args[-2:]
            if _storage(weight) in self._parameters:
                self._rows[_storage(weight)] += len(x)
                self._first_operands.setdefault(_storage(weight), (x, weight))
        return func(*args, **kwargs or {})

    def products(self, tokens: int, *, trained: bool) -> list[Product]:
        """Weights that share an input make one product."""
        widths: Counter[tuple[int, int, int, bool]] = Counter()
        for parameter, (x, weight) in self._first_operands.items():
            widths[x.data_ptr(), self._rows[parameter], len(weight), parameter == self._head] += weight.shape[1]
        return [
            Product(rows * tokens // _TRACED_TOKENS, depth, width, trained, is_head)
            for (_, rows, depth, is_head), width in widths.items()
        ]


def take_census(model: Any, batch: int, length: int, *, trained: bool) -> list[Part]:
    """The parts of a step on `batch` sequences. `model` has no adapters, and can't be run afterwards."""
    from transformers import AttentionInterface

    attentions: list[Attention] = []

    def record(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
        # A sliding window costs at least as much as sequences of its length.
        span = min(length, options.get("sliding_window") or length)
        heads, value_size = query.shape[1], value.shape[-1]
        attentions.append(Attention(batch * length // span, span, heads, key.shape[1], key.shape[-1], value_size))
        return query.new_zeros(1, _TRACED_TOKENS, heads, value_size), None

    AttentionInterface.register("arcweld_census", record)
    model.set_attn_implementation("arcweld_census")
    model.set_experts_implementation("eager")
    with torch.no_grad(), _WeightUses(model) as uses:
        model(input_ids=torch.arange(_TRACED_TOKENS, device=model.device)[None])
    return [*uses.products(batch * length, trained=trained), *attentions]
