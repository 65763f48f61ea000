"""A host's function that rotates queries and keys, in any of its layouts."""

import contextlib
import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld.integrations._transformers.formula import Formula, read_formula, unwrap_kernel
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    agree,
    is_hooked,
    is_served,
    probing,
    warn_of_fallback,
)
from arcweld.integrations._transformers.tables import repeats

# Of the tables that a function may take. The last two are right only for tables that do repeat so.
_TABLES = ("once", "first half", "halves", "pairs")
# "gathered" pairs neighbours, and then puts the pairs' first elements before all their second ones.
_PAIRINGS = ("halves", "neighbours", "gathered")
_PROBED_ANGLES = 6


@dataclass(frozen=True)
class Rotation:
    """`function(*tensors, cos, sin)` or `function(*tensors, complex_table)`, as the probe found it.

    Attributes:
        count: The number of tensors that it rotates.
        by_keyword: Whether the tables go by keyword, which lets a call leave out the keys.
        heads: The dimension of their heads, unless the call says `unsqueeze_dim`.
    """

    function: Any
    formula: Formula
    count: int
    by_keyword: bool
    is_complex: bool
    heads: int
    tables: str
    pairing: str

    @property
    def is_plain(self) -> bool:
        """Whether it is `function(q, k, cos, sin)`, and leaves each element in its place."""
        return self.count == 2 and not self.is_complex and self.pairing != "gathered"

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler makes one kernel of the host's code, and can't tell whether a table has been written to.
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        tensors, tables, heads = args[: self.count], args[self.count :], kwargs.get("unsqueeze_dim", self.heads)
        if self.by_keyword:
            tables = kwargs["cos"], kwargs["sin"]
        if self.is_complex and tables[0].is_complex():
            tables = tables[0].real, tables[0].imag
        if cause := self._obstacle(function, tensors, tables, heads):
            warn_of_fallback("a rotation", cause)
            return function(*args, **kwargs)
        results = self.compute(tensors, tables, heads)
        return results[0] if self.count == 1 else results

    def angles_for(self, function: Any, tables: Any, x: Tensor) -> list[Tensor] | None:
        """The tables as the ops take them, for the projections of `x`. None if the host's function has to run."""
        if type(tables) not in (tuple, list) or x.ndim != 3 or self._obstacle(function, (), tables, self.heads):
            return None
        batch, length, _ = tables[0].shape
        return self._once(tables) if length == x.shape[1] and batch in (1, x.shape[0]) else None

    def _once(self, tables: Any) -> list[Tensor]:
        if self.tables == "once":
            return list(tables)
        half = tables[0].shape[-1] // 2
        return [table[..., ::2] if self.tables == "pairs" else table.narrow(-1, 0, half) for table in tables]

    def _obstacle(self, function: Any, tensors: Any, tables: Any, heads: int) -> str | None:
        is_watched = isinstance(function, nn.Module) and is_hooked(function)
        if function is not self.function or is_watched or not self.formula.is_intact():
            return "something has replaced or hooked its function"
        if len(tables) != 2 or not all(map(is_served, (*tensors, *tables))):
            return UNSERVED
        cos, sin = tables
        if needs_gradient(cos, sin):
            return "its tables need a gradient"
        if self.tables in _TABLES[2:] and not repeats(cos) == repeats(sin) == self.tables:
            return "its tables were changed, moved or made by hand, so they may not hold each angle twice"
        shape = cos.shape
        if heads not in (1, 2) or len(shape) != 3 or (sin.shape, sin.dtype) != (shape, cos.dtype):
            return "its tables have another shape"
        for x in tensors:
            if len(sizes := x.shape) != 4 or sizes[3 - heads] != shape[1] or shape[0] not in (1, sizes[0]):
                return "its tables have another shape"
        return None

    def compute(self, tensors: Any, tables: Any, heads: int) -> tuple[Tensor, ...]:
        tables, results = self._once(tables), []
        for x in tensors:
            out = arcweld.rotary(x.transpose(heads, 2), *tables, interleaved=self.pairing != "halves")
            if self.pairing == "gathered":
                out = out.unflatten(-1, (-1, 2)).mT.flatten(-2)
            results.append(out.transpose(heads, 2))
        return tuple(results)


def identify_rotation(function: Any, by_keyword: bool) -> Rotation:
    plain = unwrap_kernel(function)
    if (rotation := _identify(function, read_formula(plain), by_keyword)) is None:
        raise Skip(f"{plain.__name__} isn't a rotation that Arcweld has")
    return rotation


@functools.cache
def _identify(function: Any, formula: Formula, by_keyword: bool) -> Rotation | None:
    plain = unwrap_kernel(function)
    names = list(inspect.signature(plain).parameters)
    is_complex, count = "cos" not in names, 1 if by_keyword or names[1:2] == ["cos"] else 2
    with probing() as generator:
        for layout in itertools.product((1, 2), _TABLES, _PAIRINGS):
            rotation = Rotation(function, formula, count, by_keyword, is_complex, *layout)
            trial = functools.partial(_try, rotation, plain, generator)
            # With wider heads, or heads in the other dimension, the host's code may raise. It may not differ.
            others = [{"unsqueeze_dim": 3 - rotation.heads}] * ("unsqueeze_dim" in names)
            if trial(0) and trial(4) is not False and all(trial(0, **each) is not False for each in others):
                return rotation
    return None


def _try(rotation: Rotation, function: Any, generator: Any, spare: int, **options: int) -> bool | None:
    """Whether they agree on heads with `spare` elements that don't rotate. None if the host's code refuses those."""
    random = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
    heads, angles = options.get("unsqueeze_dim", rotation.heads), random(2, 4, 5, _PROBED_ANGLES)
    cos, sin = {
        "once": angles,
        "first half": torch.cat([angles, random(angles.shape)], -1),
        "halves": torch.cat([angles, angles], -1),
        "pairs": angles.repeat_interleave(2, -1),
    }[rotation.tables]
    tensors = [each.transpose(heads, 2) for each in random(rotation.count, 4, 5, 7, 2 * _PROBED_ANGLES + spare)]
    ours = rotation.compute(tensors, (cos, sin), heads)
    with contextlib.suppress(Exception):
        if rotation.by_keyword:
            theirs = function(*tensors, cos=cos, sin=sin, **options)
        else:
            theirs = function(*tensors, *([torch.complex(cos, sin)] if rotation.is_complex else [cos, sin]), **options)
        theirs = [theirs] if rotation.count == 1 else theirs
        return len(theirs) == len(ours) and all(map(agree, ours, theirs))
    return None
