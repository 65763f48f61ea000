"""An op's arguments and results, declared once as a PyTorch schema."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from arcweld._arguments import (
    BOOL,
    INTEGER,
    NUMBER,
    STRING,
    TENSOR,
    Kind,
    optional,
    wrong_type,
)

# A call's arguments by name. Once its results are allocated, they are here too.
Args = dict[str, Any]

_KINDS: dict[str, Kind] = {
    "Tensor": TENSOR,
    "number": NUMBER,  # How PyTorch prints `Scalar`.
    "float": NUMBER,
    "int": INTEGER,
    "SymInt": INTEGER,
    "bool": BOOL,
    "str": STRING,
    "ScalarType": ("a dtype", (torch.dtype,)),
}
_KINDS |= {f"Optional[{name}]": optional(kind) for name, kind in _KINDS.items()}


def reader(names: Sequence[str]) -> Callable[[Args], tuple[Any, ...]]:
    """Gives the values of these names, several times faster than a loop does."""
    return itemgetter(*names) if len(names) > 1 else lambda args: (args[names[0]],) if names else ()


class Declaration:
    """Three things in a schema mean more to us than to PyTorch.

    - A `Scalar` is a number that may change from step to step. A `float` is compiled into a graph.
    - `bool wants_<result>` says whether to make that result.
    - `str op` is what errors name, in an op that serves several public functions.
    """

    def __init__(self, schema: str) -> None:
        parsed = torch._C.parse_schema(schema)
        types = {each.name: str(each.real_type) for each in parsed.arguments}
        self.schema = schema
        self.name: str = parsed.name
        self.arguments = tuple(types)
        self.results = tuple(each.name for each in parsed.returns)
        self.tensors = tuple(name for name, type_ in types.items() if "Tensor" in type_)
        self.scalars = tuple(name for name, type_ in types.items() if "number" in type_)
        self.written = tuple(each.name for each in parsed.arguments if each.alias_info is not None)
        self.read_arguments, self.read_tensors = reader(self.arguments), reader(self.tensors)
        self._kinds = {name: _KINDS[type_] for name, type_ in types.items()}

    def label(self, args: Args) -> str:
        label: str = args.get("op", self.name)
        return label

    def require_types(self, args: Args) -> None:
        for name, value in args.items():
            kind = self._kinds[name]
            if not isinstance(value, kind[1]):
                raise wrong_type(self.label(args), name.removeprefix("wants_"), kind, value)

    def read_scalars(self, args: Args) -> None:
        """Replaces each tensor in which a compiled graph passed a `Scalar` by its value."""
        for name in self.scalars:
            if isinstance(args[name], torch.Tensor):
                args[name] = args[name].item()

    def require_one_device(self, args: Args) -> None:
        """One meta tensor sends a whole call to the fake, where the C++ checks can't see the mix."""
        first, *others = (name for name in self.tensors if args[name] is not None)
        for name in others:
            if args[name].device != args[first].device:
                raise ValueError(
                    f"{self.label(args)}: {name} must be on {args[first].device} like {first}, "
                    f"but is on {args[name].device}"
                )
