"""Reads a gated activation, with its clamps, from the source of a method. A probe would miss a clamp.

The method is run on symbols. Each value is a term: the input, a number, the name of one of the module's attributes, or
a tuple of an operation and its operands. Any statement or operation that isn't known here ends the reading.
"""

import ast
import functools
import re
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional

from arcweld.integrations._transformers.guards import Skip
from arcweld.integrations._transformers.source import read_tree

UNKNOWN_GATE = "it isn't a gated MLP that Arcweld knows"

_Term = Any
_INPUT = ("input",)
_FUNCTIONS = (torch.sigmoid, functional.sigmoid, functional.silu)
_STEPS = {"(..., ::2)": 0, "(..., 0::2)": 0, "(..., 1::2)": 1}


@dataclass(frozen=True)
class Gate:
    """What a method computes.

    Attributes:
        layers: The attributes that it calls, in order: none, or those that make the gate and up, and then the down.
        interleaved: Whether the gate and up alternate in one tensor.
        activation: The attribute that it calls on the gate. None if it spells out SiLU.
        settings: Fields of a `Swiglu`, each with a constant or the name of the attribute that holds it.
        optional: The attributes that turn their clamps off by being None.
    """

    layers: tuple[str, ...] = ()
    interleaved: bool = False
    activation: str | None = None
    settings: tuple[tuple[str, str | float], ...] = ()
    optional: tuple[str, ...] = ()


def read_gate(method: Any) -> Gate:
    """Of a method with one argument: an MLP's input, or the merged gate and up. Raises `Skip` if it is none."""
    run = _Run(method)
    product, last = run.result, []
    match product:
        case ("call", down, inner):
            product, last = inner, [down]
    match product:
        case ("*", first, second):
            for opened, up in ((first, second), (second, first)):
                if gate := _match_factors(opened, up, last, run):
                    return gate
    raise Skip(UNKNOWN_GATE)


def _match_factors(opened: _Term, up: _Term, last: list[str], run: "_Run") -> Gate | None:
    """Takes off the operations that each may have, from the outermost in."""
    settings, activation = {}, None
    match up:
        case ("+", inner, offset):
            up, settings["up_offset"] = inner, offset
    match up:
        case ("clamp", inner, ("-", lowest), limit) if lowest == limit:
            up, settings["up_limit"] = inner, limit
    match opened:
        case ("clamp", inner, None, limit):
            opened, settings["activation_limit"] = inner, limit
    match opened:
        case ("call", activation, gate) | ("silu", activation, gate):
            pass
        case ("*", gate, ("sigmoid", None, ("*", same, alpha))) if gate == same:
            settings["alpha"] = alpha
        case _:
            return None
    match gate:
        case ("clamp", inner, None, limit):
            gate, settings["gate_limit"] = inner, limit
    match gate, up:
        case (("half" | "step") as cut, 0, merged), _ if up == (cut, 1, merged):
            sources = [] if merged == _INPUT else [merged]
        case _:
            sources = [gate, up]
    first = [each[1] for each in sources if isinstance(each, tuple) and each[::2] == ("call", _INPUT)]
    # A layer that is called twice or out of turn would draw other random numbers, in its dropout.
    calls_layers_once = [name for name in run.calls if name != activation] == first + last
    if len(first) != len(sources) or bool(first) != bool(last) or not calls_layers_once:
        return None
    if not all(isinstance(each, str | int | float) for each in settings.values()):
        return None
    return Gate((*first, *last), gate[0] == "step", activation, tuple(settings.items()), tuple(run.optional))


class _Run:
    """A method's `result`, the attributes that it `calls`, and those that it tests for None."""

    def __init__(self, method: FunctionType) -> None:
        tree = read_tree(method)
        self.calls: list[str] = []
        self.optional: list[str] = []
        self._method = method
        match tree.args, tree.body:
            case ast.arguments([], [ast.arg("self"), ast.arg(name)], None, [], _, None), [*body, ast.Return(result)]:
                self._values: dict[str, _Term] = {name: _INPUT}
                for statement in body:
                    self._execute(statement)
                self.result = self._evaluate(result)
            case _:
                raise Skip(UNKNOWN_GATE)

    def _execute(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                self._values[name] = self._evaluate(value)
            case ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], value):
                self._values[first], self._values[second] = self._evaluate_pair(value)
            case ast.If(test, body, []) if guard := re.fullmatch(r"self\.(\w+) is not None", ast.unparse(test)):
                self._execute_clamps(body, guard[1])
            case _:
                raise Skip(UNKNOWN_GATE)

    def _execute_clamps(self, body: list[ast.stmt], limit: str) -> None:
        """The body may only clamp values where they are, so that to skip it is to have no limit."""
        before, calls = dict(self._values), len(self.calls)
        for statement in body:
            self._execute(statement)
        for name, value in self._values.items():
            old = before.get(name)
            if value not in (old, ("clamp", old, None, limit), ("clamp", old, ("-", limit), limit)):
                raise Skip(UNKNOWN_GATE)
        if len(self.calls) > calls:
            raise Skip(UNKNOWN_GATE)
        self.optional.append(limit)

    def _evaluate_pair(self, node: ast.expr) -> tuple[_Term, _Term]:
        match node:
            case ast.Tuple([first, second]):
                return self._evaluate(first), self._evaluate(second)
            case ast.Call(ast.Attribute(tensor, "chunk")) if ast.unparse(node).endswith(("(2, dim=-1)", "(2, -1)")):
                merged = self._evaluate(tensor)
                return ("half", 0, merged), ("half", 1, merged)
        raise Skip(UNKNOWN_GATE)

    def _evaluate(self, node: ast.expr | None) -> _Term:
        match node:
            case ast.Name(name) if name in self._values:
                return self._values[name]
            case ast.Constant(int() | float() | None as constant):
                return constant
            case ast.Attribute(ast.Name("self"), name):
                return name
            case ast.UnaryOp(ast.USub(), operand):
                return "-", self._evaluate(operand)
            case ast.BinOp(left, ast.Mult() | ast.Add() as operator, right):
                return "*" if isinstance(operator, ast.Mult) else "+", self._evaluate(left), self._evaluate(right)
            case ast.Subscript(tensor, index) if ast.unparse(index) in _STEPS:
                return "step", _STEPS[ast.unparse(index)], self._evaluate(tensor)
            case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
                term = "call", name, self._evaluate(argument)
                self.calls.append(name)
                return term
            case ast.Call(ast.Attribute(tensor, "clamp"), [], keywords):
                clamped, bounds = self._evaluate(tensor), {each.arg: self._evaluate(each.value) for each in keywords}
                if bounds.keys() <= {"min", "max"}:
                    return "clamp", clamped, bounds.get("min"), bounds.get("max")
            case ast.Call(callee, [argument], []) if (function := self._global(callee)) in _FUNCTIONS:
                return function.__name__, None, self._evaluate(argument)
        raise Skip(UNKNOWN_GATE)

    def _global(self, node: ast.expr) -> Any:
        first, *rest = ast.unparse(node).split(".")
        code = self._method.__code__
        root = None if first in code.co_varnames + code.co_freevars else self._method.__globals__.get(first)
        return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, root)
