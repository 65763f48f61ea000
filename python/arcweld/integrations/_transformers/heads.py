"""Reads how attention makes its rotated queries and keys and its values, by running the start of `forward` on symbols.

A symbol has only the methods that are known here, so anything else raises, which ends the reading.
"""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from arcweld.integrations._transformers.rotation import Rotation

# Nothing that could branch on a symbol.
_SYNTAX = (
    *(ast.Assign, ast.Name, ast.Attribute, ast.Call, ast.keyword, ast.Constant, ast.Tuple, ast.Starred),
    *(ast.Subscript, ast.Slice, ast.BinOp, ast.operator, ast.UnaryOp, ast.USub, ast.expr_context),
)
_BATCH, _LENGTH = object(), object()


@dataclass(frozen=True)
class Heads:
    """What the first `length` statements of `forward` do, while the module has these `settings`.

    Attributes:
        layers: The children that project the input: those of the queries, the keys and the values, or one for all.
        cuts: Where the keys and the values start, in the result of a single layer.
        norms: The children that normalise each head of the queries and of the keys, if any.
        tables: The argument that holds `cos` and `sin`.
        function: The global name of the rotation.
        kept: The statements among these that compute no tensor.
        results: For queries, keys and values: the variable, and whether its heads come before its tokens.
    """

    layers: tuple[str, ...]
    cuts: tuple[int, ...]
    head_dim: int
    norms: tuple[str | None, str | None]
    tables: str
    function: str
    settings: tuple[tuple[str, Any], ...]
    length: int
    kept: tuple[str, ...]
    results: tuple[tuple[str, bool], ...]


class _Unknown(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unknown


class _Input:
    shape = _BATCH, _LENGTH, object()

    def size(self) -> tuple[object, ...]:
        return self.shape


@dataclass(frozen=True)
class _Tables:
    name: str

    def __iter__(self) -> Iterator[tuple["_Tables", str]]:
        return iter([(self, "cos"), (self, "sin")])


@dataclass(frozen=True)
class _Projection:
    """Some columns of a layer's result. With a `head_dim` they have been cut into heads."""

    layer: str
    columns: tuple[int | None, int | None] = (None, None)
    head_dim: int | None = None
    has_heads_first: bool = False
    norm: str | None = None
    is_rotated: bool = False

    def __getitem__(self, index: Any) -> "_Projection":
        rest, columns = index
        _require(rest is ... and self == _Projection(self.layer) and columns.step is None)
        return replace(self, columns=(columns.start or None, columns.stop))

    def view(self, *sizes: Any) -> "_Projection":
        batch, length, _, head_dim = sizes[0] if len(sizes) == 1 else sizes
        _require(self.head_dim is None and (batch, length) == (_BATCH, _LENGTH) and head_dim > 0)
        return replace(self, head_dim=head_dim)

    reshape = view

    def transpose(self, first: int, second: int) -> "_Projection":
        _require(self.head_dim and {first, second} == {1, 2})
        return replace(self, has_heads_first=not self.has_heads_first)


class _Owner:
    """The module, or its config."""

    def __init__(self, real: Any, path: str, run: "_Run") -> None:
        self._real, self._path, self._run = real, path, run

    def __getattr__(self, name: str) -> Any:
        value, path = getattr(self._real, name), self._path + name
        if isinstance(value, nn.Module):
            return functools.partial(self._run.call, path)
        if isinstance(value, PreTrainedConfig):
            return _Owner(value, f"{path}.", self._run)
        _require(isinstance(value, int | float | str | None))
        self._run.settings[path] = value
        return value


class _Run:
    def __init__(self, tree: ast.FunctionDef, module: nn.Module, rotations: dict[str, Rotation]) -> None:
        self.settings: dict[str, Any] = {}
        self.calls: list[str] = []
        self.kept: list[str] = []
        self.rotated: list[tuple[str, str]] = []
        _, x, *others = self._parameters = [each.arg for each in tree.args.args]
        self._self = {"self": _Owner(module, "", self)}
        self._functions = {name: functools.partial(self._rotate, name, each) for name, each in rotations.items()}
        self.values: dict[str, Any] = {**self._self, x: _Input(), **{name: _Tables(name) for name in others}}

    def call(self, child: str, x: Any) -> _Projection:
        self.calls.append(child)
        if isinstance(x, _Input):
            return _Projection(child)
        _require(isinstance(x, _Projection) and x.head_dim and x.norm is None and not x.is_rotated)
        normed: _Projection = replace(x, norm=child)
        return normed

    def _rotate(self, name: str, rotation: Rotation, q: Any, k: Any, cos: Any, sin: Any, **options: int) -> Any:
        _require(rotation.is_plain and (cos, sin) == tuple(cos[0]) and options.keys() <= {"unsqueeze_dim"})
        heads = options.get("unsqueeze_dim", rotation.heads)
        _require(all(each.head_dim and heads == (1 if each.has_heads_first else 2) for each in (q, k)))
        self.rotated.append((cos[0].name, name))
        return replace(q, is_rotated=True), replace(k, is_rotated=True)

    def execute(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.If):
            _require(not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement.test)))
            is_true = eval(ast.unparse(statement.test), {"__builtins__": {}}, self._self)
            for each in statement.body if is_true else statement.orelse:
                self.execute(each)
            return
        nodes, text = list(ast.walk(statement)), ast.unparse(statement)
        _require(all(isinstance(node, _SYNTAX) for node in nodes))
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        _require(all(isinstance(node, ast.Name | ast.Tuple) for node in stores))
        targets = [node.id for node in stores if isinstance(node, ast.Name)]
        _require(not set(targets) & set(self._parameters))
        has_tensor = any(isinstance(self.values.get(name), _Projection) for name in _names(statement))
        calls = len(self.calls)
        exec(text, {"__builtins__": {}, **self._functions}, self.values)
        if has_tensor or len(self.calls) > calls:
            _require(all(isinstance(self.values[name], _Projection) for name in targets))
        else:
            self.kept.append(text)


def _names(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def read_heads(tree: ast.FunctionDef, module: nn.Module, rotations: dict[str, Rotation]) -> Heads | None:
    """None unless `attention_inputs` computes the same."""
    run = _Run(tree, module, rotations)
    try:
        for length, statement in enumerate(tree.body, 1):
            run.execute(statement)
            if run.rotated:
                return _summarise(run, length, _names(*tree.body[length:]))
    except (_Unknown, AttributeError, LookupError, NameError, TypeError, ValueError):
        pass
    finally:
        vars(run).clear()  # Its cycles would keep a deleted model's memory until the next collection.
    return None


def _summarise(run: _Run, length: int, used_later: set[str]) -> Heads:
    ((tables, function),) = run.rotated
    live = [(name, each) for name, each in run.values.items() if isinstance(each, _Projection) and name in used_later]
    # Queries and keys get the same treatment, so it doesn't matter which of the two is which.
    live.sort(key=lambda item: (not item[1].is_rotated, item[1].columns[0] or 0))
    q, k, v = (each for _, each in live)
    _require(k.is_rotated and not v.is_rotated and v.norm is None and q.head_dim == k.head_dim == v.head_dim)
    layers = tuple(dict.fromkeys(each.layer for each in (q, k, v)))
    _require(sorted(run.calls) == sorted([*layers, *(each.norm for each in (q, k) if each.norm)]))
    columns: Any = q.columns, k.columns, v.columns
    cuts = () if len(layers) == 3 else columns[1]
    if cuts:
        _require(len(layers) == 1 and columns == ((None, cuts[0]), cuts, (cuts[1], None)) and 0 < cuts[0] < cuts[1])
    else:
        _require(set(columns) == {(None, None)})
    results = tuple((name, each.has_heads_first) for name, each in live)
    head_dim, norms, settings = q.head_dim or 0, (q.norm, k.norm), tuple(run.settings.items())
    return Heads(layers, cuts, head_dim, norms, tables, function, settings, length, tuple(run.kept), results)
