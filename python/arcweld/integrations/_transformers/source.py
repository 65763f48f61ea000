"""Swaps a few expressions of a host's `forward` for fused ones, and leaves the rest of its code as it is.

The copy shares the original's globals, so it finds a function that someone replaces there later. It is made in memory,
from the syntax tree, and keeps the original's line numbers.

A pattern is Python: one expression, or a run of statements. In it, a name or an attribute in capitals stands for any,
and `f(...)` for any arguments. In a replacement, `FUSED` is Arcweld's function.
"""

import ast
import copy
import functools
import linecache
import re
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from arcweld.integrations._transformers.guards import Skip

Forward = Callable[..., Any]
# The text that each of a pattern's placeholders stands for.
Match = dict[str, str]

_PLACEHOLDER = re.compile(r"\b[A-Z]+\b|\.\.\.")


def read_tree(function: Any) -> ast.FunctionDef:
    """The tree of the code that runs, without its docstring. It is shared: don't change it."""
    if isinstance(function, FunctionType):
        code = function.__code__
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if tree := _definitions(text).get(code):
            return tree
    raise Skip(f"the source of {getattr(function, '__qualname__', 'its forward')} can't be read")


@functools.lru_cache(maxsize=8)
def _definitions(text: str) -> dict[CodeType, ast.FunctionDef]:
    """By compiled code, so that a file that has changed since it was imported matches nothing."""
    try:
        module = ast.parse(text)
        codes = {(code.co_name, code.co_firstlineno): code for code in _codes(compile(module, "", "exec"))}
    except SyntaxError:
        return {}
    definitions = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            key = node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if ast.get_docstring(node) is not None and len(node.body) > 1:
                del node.body[0]
            if key in codes:
                definitions[codes[key]] = node
    return definitions


def _codes(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes(each)


def undecorated(function: Any) -> list[FunctionType]:
    """transformers' decorators from the outermost in, and then the function. Each holds the next in its closure."""
    if not isinstance(function, FunctionType):
        raise Skip("something has replaced its class's forward")
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return [function]
    is_held = any(cell.cell_contents is inner for cell in function.__closure__ or ())
    if not is_held or not function.__globals__["__name__"].startswith(("transformers.", "kernels.")):
        raise Skip("something has wrapped its class's forward")
    return [function, *undecorated(inner)]


class Source:
    """A copy of `forward` that is being rewritten."""

    def __init__(self, forward: Forward) -> None:
        *self._decorators, self.function = undecorated(forward)
        if any(name.startswith("_") and "__" in name.rstrip("_") for name in self.function.__code__.co_names):
            raise Skip("its forward uses names that are private to its class")
        self.tree = copy.deepcopy(read_tree(self.function))
        self._fused: dict[str, object] = {}

    @property
    def is_undecorated(self) -> bool:
        """Or nearly: a decorator may rename old keywords, or choose the kernels of the functions that it calls."""
        harmless = "transformers.utils.deprecation", "kernels."
        return all(each.__globals__["__name__"].startswith(harmless) for each in self._decorators)

    def find(self, pattern: str) -> list[Match]:
        return [match for _, _, _, match in self._search(pattern)]

    def ending(self, pattern: str) -> Match | None:
        """Its match, if it has only one, and that is the function's last statements."""
        match list(self._search(pattern)):
            case [(self.tree, "body", slice(stop=stop), found)] if stop == len(self.tree.body):
                return found
        return None

    def replace(self, pattern: str, replacement: str, fused: object = None) -> list[Match]:
        places = list(self._search(pattern))
        # From the last and the innermost, so that the others stay where they were found.
        for parent, field, where, match in reversed(places):
            text = _PLACEHOLDER.sub(functools.partial(self._fill, match, fused), replacement)
            old = getattr(parent, field)
            if isinstance(where, slice):
                old[where] = _parse(text, old[where.start])
            elif where is None:
                setattr(parent, field, _parse(text, old)[0].value)
            else:
                old[where] = _parse(text, old[where])[0].value
        return [match for *_, match in places]

    def prepend(self, statement: str, fused: object) -> None:
        text = _PLACEHOLDER.sub(functools.partial(self._fill, {}, fused), statement)
        self.tree.body[:0] = _parse(text, self.tree.body[0])

    def bypass(self, count: int, condition: str, statements: list[str]) -> None:
        """Runs `statements` in place of the first `count`, when the condition holds."""
        (branch,) = _parse(f"if {condition}: {'; '.join(statements)}", self.tree.body[0])
        branch.orelse, self.tree.body[:count] = self.tree.body[:count], [branch]

    def build(self) -> Forward:
        old = self.function
        cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
        cells |= {name: CellType(value) for name, value in self._fused.items()}
        # Inside a function that has them as parameters, these names compile to closure variables.
        module: Any = ast.parse(f"def enclosing({', '.join(cells)}): pass")
        module.body[0].body = [self.tree]
        self.tree.decorator_list = []
        codes = _codes(compile(module, old.__code__.co_filename, "exec"))
        code = next(each for each in codes if each.co_name == self.tree.name)
        new = _like(old, code, [cells[name] for name in code.co_freevars])
        for wrapper in reversed(self._decorators):
            closure = [CellType(new) if cell.cell_contents is old else cell for cell in wrapper.__closure__ or ()]
            # Dynamo keeps what it has compiled with the code object, so the copy needs its own.
            old, new = wrapper, _like(wrapper, wrapper.__code__.replace(), closure)
        return new

    def _fill(self, match: Match, fused: object, placeholder: re.Match[str]) -> str:
        if placeholder[0] != "FUSED":
            return match[placeholder[0]]
        name = f"_arcweld_{len(self._fused)}"
        self._fused[name] = fused
        return name

    def _search(self, pattern: str) -> Iterator[tuple[ast.AST, str, slice | int | None, Match]]:
        """Each match's parent, the parent's field, and its place in that field if that is a list."""
        statements = ast.parse(pattern).body
        first = statements[0]
        for parent in ast.walk(self.tree):
            for field, value in ast.iter_fields(parent):
                indices = range(len(value)) if isinstance(value, list) else ()
                places: list[Any]
                wanted: Any
                if isinstance(first, ast.Expr):
                    wanted, places = first.value, [*indices] if isinstance(value, list) else [None]
                else:
                    wanted, places = statements, [slice(index, index + len(statements)) for index in indices]
                for where in places:
                    match: Match = {}
                    if _matches(wanted, value if where is None else value[where], match):
                        yield parent, field, where, match


def _matches(pattern: Any, node: Any, match: Match) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.isupper():
        # What stands for an expression twice must be a name: anything else might not have one value.
        is_valid = isinstance(node, ast.Name if pattern.id in match else ast.expr)
        return is_valid and match.setdefault(pattern.id, text := ast.unparse(node)) == text
    if isinstance(pattern, str) and pattern.isupper():
        return isinstance(node, str) and match.setdefault(pattern, node) == node
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list):
        return len(pattern) == len(node) and all(_matches(*pair, match) for pair in zip(pattern, node, strict=True))
    if isinstance(pattern, ast.Call) and [getattr(each, "value", None) for each in pattern.args] == [...]:
        if is_match := _matches(pattern.func, node.func, match):
            match["..."] = ", ".join(map(ast.unparse, [*node.args, *node.keywords]))
        return is_match
    if isinstance(pattern, ast.AST):
        return all(_matches(value, getattr(node, name), match) for name, value in ast.iter_fields(pattern))
    return bool(pattern == node)


def _parse(text: str, place: ast.AST) -> list[Any]:
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body


def _like(function: FunctionType, code: CodeType, closure: list[CellType]) -> FunctionType:
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, tuple(closure))
    new.__kwdefaults__ = function.__kwdefaults__
    return new
