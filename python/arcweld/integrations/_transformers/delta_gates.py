"""A gated delta net's gates, put off until its rule is called. So Arcweld's can work them out itself."""

import ast
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.nn import functional

from arcweld.integrations._transformers.source import Source

_GATES = "BETA = B.sigmoid(); G = -self.A_log.float().exp() * F.softplus(A.float() + self.dt_bias)"


def finish_gates(layer: Any, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    return {"g": -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias), "beta": b.sigmoid()}


def put_off_gates(source: Source, rules: Collection[str]) -> bool:
    """If it does, each call of the `rules` gets `a` as its `g`, and `b` as its `beta`."""
    if len(matches := source.find(_GATES)) != 1:
        return False
    match = matches[0]
    if source.function.__globals__.get(match["F"]) is not functional:
        return False
    if not all(_goes_only_to(source.tree, match[name], rules, name.lower()) for name in ("G", "BETA")):
        return False
    return bool(source.replace(_GATES, "BETA, G = B, A"))


def _goes_only_to(tree: ast.AST, name: str, rules: Collection[str], keyword: str) -> bool:
    """Whether the variable is set once, is only cut along its tokens, and is that keyword in each call of the rules."""
    nodes = list(ast.walk(tree))
    names: set[str] = {name}
    known: set[ast.AST] = set()
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(parts)], ast.Call(function, [ast.Name(id=whole) as read, *_])) if (
                whole == name and ast.unparse(function) == "torch.tensor_split"
            ):
                names.update(map(ast.unparse, parts))
                known.update([read, *parts])
    for call in (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in rules):
        value = next(each.value for each in call.keywords if each.arg == keyword)
        value = value.value if isinstance(value, ast.Subscript) else value
        if ast.unparse(value) not in names:
            return False
        known.add(value)
    return sum(isinstance(node, ast.Name) and node.id in names and node not in known for node in nodes) == 1
