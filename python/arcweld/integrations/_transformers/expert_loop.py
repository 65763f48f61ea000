"""Finds whether the eager loop of a class of experts computes what its flags say, as the other implementations do.

A probe tries it on stand-ins. That can be trusted if it has no words but those of indexing and of smooth arithmetic.
"""

import ast
import functools
import re
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from arcweld import reference
from arcweld.integrations._transformers.guards import Skip, agree, probing
from arcweld.integrations._transformers.source import Forward, read_tree

_WORDS = {
    *("num_experts", "act_fn", "_apply_gate", "gate_up_proj", "up_proj", "down_proj"),
    *("gate_up_proj_bias", "up_proj_bias", "down_proj_bias"),
    *("nn", "functional", "no_grad", "one_hot", "permute", "sum", "greater", "nonzero", "where", "squeeze", "item"),
    *("numel", "linear", "chunk", "zeros_like", "index_add_", "to", "float", "float32", "dtype", "device"),
}
_SKIPS = re.compile(r"if \w+( == self\.num_experts|\.numel\(\) == 0):\s+continue")
_TOKENS, _EXPERTS, _WIDTH, _INNER = 16, 4, 6, 5


class Loop(Enum):
    CALLS_ITS_GATE = auto()  # Or has none.
    INLINES_THE_USUAL_GATE = auto()
    UNKNOWN = auto()


@functools.cache
def classify_loop(eager: Forward, has_gate: bool, has_bias: bool, is_transposed: bool) -> Loop:
    try:
        if not all(_is_plain(node, eager) for statement in read_tree(eager).body for node in ast.walk(statement)):
            return Loop.UNKNOWN
    except Skip:
        return Loop.UNKNOWN
    with probing() as generator:
        normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
        x, (weights, ids) = normal(_TOKENS, _WIDTH), normal(_TOKENS, _EXPERTS).topk(2)
        first, down = normal(_EXPERTS, (1 + has_gate) * _INNER, _WIDTH), normal(_EXPERTS, _WIDTH, _INNER)
        first_bias, down_bias = (normal(each.shape[:2]) if has_bias else None for each in (first, down))
        name = "gate_up_proj" if has_gate else "up_proj"
        stand_in = SimpleNamespace(num_experts=_EXPERTS, act_fn=torch.tanh, _apply_gate=_odd_gate)
        for key, weight, bias in ((name, first, first_bias), ("down_proj", down, down_bias)):
            vars(stand_in).update({key: weight.mT if is_transposed else weight, f"{key}_bias": bias})
        try:
            theirs = eager(stand_in, x, ids, weights)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return Loop.UNKNOWN
        plan = reference.moe_plan(ids, _EXPERTS)
        projected = reference.grouped_linear(reference.moe_dispatch(x, plan), first, plan, first_bias)

        def ends_with(inner: Tensor) -> bool:
            outputs = reference.grouped_linear(inner, down, plan, down_bias)
            return agree(reference.moe_combine(outputs, weights, plan), theirs)

        if ends_with(_odd_gate(projected) if has_gate else projected.tanh()):
            return Loop.CALLS_ITS_GATE
        if has_gate and ends_with(projected[:, :_INNER].tanh() * projected[:, _INNER:]):
            return Loop.INLINES_THE_USUAL_GATE
    return Loop.UNKNOWN


def _odd_gate(gate_up: Tensor) -> Tensor:
    return gate_up[..., :_INNER].cos() + gate_up[..., _INNER:].sin()


def _is_plain(node: ast.AST, eager: Any) -> bool:
    match node:
        case ast.Attribute():
            return node.attr in _WORDS
        case ast.Constant():
            return node.value in (None, 0, 1, 2)
        case ast.If():
            return _SKIPS.fullmatch(ast.unparse(node)) is not None
        case ast.Compare():
            return ast.unparse(node).endswith((" == self.num_experts", ".numel() == 0"))
        case ast.Name() if node.id not in eager.__code__.co_varnames:
            return eager.__globals__.get(node.id) in (torch, nn, nn.functional)
    return not isinstance(node, ast.IfExp | ast.BoolOp | ast.While | ast.Try | ast.Match | ast.Mod | ast.FloorDiv)
