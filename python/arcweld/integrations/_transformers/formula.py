"""Decides whether a numeric probe can be trusted to identify a function, such as a norm or a rotation.

A probe misses a clamp at a large value, or a branch on a size. So the function, and the helpers that it calls, may only
do smooth arithmetic, rearrange, and branch on a module's settings. Two such functions that agree on random numbers
agree everywhere.
"""

import ast
import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import nn

from arcweld.integrations._transformers.guards import Skip, origin
from arcweld.integrations._transformers.source import read_tree

_SYNTAX = (
    *(ast.Assign, ast.Return, ast.If, ast.IfExp, ast.Name, ast.Attribute, ast.Call, ast.keyword, ast.Constant),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow, ast.UnaryOp, ast.USub),
    *(ast.Compare, ast.Is, ast.IsNot, ast.Tuple, ast.List, ast.Starred, ast.Subscript, ast.Slice, ast.Load, ast.Store),
)
_WORDS = {
    *("mean", "pow", "rsqrt", "sqrt", "square", "functional", "silu", "sigmoid"),
    *("cat", "chunk", "flatten", "repeat_interleave", "reshape", "shape", "stack", "transpose", "unsqueeze", "view"),
    *("dtype", "float", "float32", "to", "type_as", "view_as_complex", "view_as_real"),
}
# A probe's sizes are all larger, so it sees what any slice does.
_CONSTANTS = (None, ..., 0, 0.5, 1, 2, 3)


@dataclass(frozen=True)
class Formula:
    """What a function's result depends on besides its arguments.

    Attributes:
        attributes: The names that it reads from `self`, apart from methods.
        methods: The methods that it calls, by name.
        helpers: Each caller of a global function, with that function's name, and the function.
    """

    attributes: tuple[str, ...] = ()
    methods: tuple[tuple[str, Any], ...] = ()
    helpers: tuple[tuple[Any, str, Any], ...] = ()

    def is_intact(self, module: nn.Module | None = None) -> bool:
        for name, method in self.methods:
            if getattr(type(module), name) is not method or name in module.__dict__:
                return False
        return not self.helpers or all(caller.__globals__[name] is helper for caller, name, helper in self.helpers)


def unwrap_kernel(function: Any) -> Any:
    """If the `kernels` package is installed, transformers has it wrap some functions in a module."""
    if isinstance(function, nn.Module) and origin(forward := type(function).forward).startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def read_formula(function: Any, owner: type | None = None) -> Formula:
    """Raises `Skip` unless a probe can be trusted. `owner` is the class of `self`, for a method."""
    attributes: set[str] = set()
    methods, helpers, queue = {}, {}, [function]
    for each in queue:
        for node in (node for statement in read_tree(each).body for node in ast.walk(statement)):
            callee = None
            if _is_of_self(node) and isinstance(callee := getattr(owner, node.attr, None), FunctionType):
                methods[node.attr] = callee
            elif _is_of_self(node):
                attributes.add(node.attr)
            elif not _is_plain(node, each):
                raise Skip(f"Arcweld doesn't know the arithmetic of {each.__qualname__}")
            elif isinstance(node, ast.Name) and isinstance(callee := _global(node, each), FunctionType):
                helpers[each, node.id] = callee
            if isinstance(callee, FunctionType) and callee not in queue:
                queue.append(callee)
    called = tuple((*key, helper) for key, helper in helpers.items())
    return Formula(tuple(sorted(attributes)), tuple(methods.items()), called)


def _is_of_self(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and ast.unparse(node.value) == "self"


def _global(name: ast.Name, function: FunctionType) -> object:
    return None if name.id in function.__code__.co_varnames else function.__globals__.get(name.id)


def _is_plain(node: Any, function: FunctionType) -> bool:
    match node:
        case ast.Attribute():
            return isinstance(node.ctx, ast.Load) and node.attr in _WORDS
        case ast.Subscript():
            return isinstance(node.ctx, ast.Load)
        case ast.Constant():
            return node.value in _CONSTANTS
        case ast.If() | ast.IfExp():
            return _is_of_self(node.test) or isinstance(node.test, ast.Compare)
        case ast.Compare():
            return ast.unparse(node).endswith(" None")
        case ast.Name() if node.id in function.__code__.co_freevars:
            return False
        case ast.Name() if node.id not in function.__code__.co_varnames:
            value = _global(node, function)
            return isinstance(value, FunctionType) or value in (torch, nn, nn.functional) or node.id == "ACT2FN"
    return isinstance(node, _SYNTAX)
