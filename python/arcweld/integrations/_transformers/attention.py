"""An attention module's work before the attention call: its projections, and the rotation."""

import ast
import contextlib
import functools
import re
from typing import Any

from torch import Tensor, nn

from arcweld._arguments import needs_gradient
from arcweld._layer.projections import project_together
from arcweld.integrations._transformers.guards import Skip, are_bare_linear, is_served
from arcweld.integrations._transformers.rotation import Rotation, identify_rotation
from arcweld.integrations._transformers.source import Forward, Source, read_tree, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
# A call's arguments, by the number of tensors that it rotates and whether its table is complex.
_ARGUMENTS = {(2, False): "Q, K, COS, SIN", (1, False): "X, COS, SIN", (2, True): "Q, K, TABLE"}
# An indexer's queries. Its pooled keys take tables that it gathers itself, which aren't known to hold each angle twice.
_BY_KEYWORD = "X, cos=cos, sin=sin"


def plan_attention(module: nn.Module) -> Patch | None:
    forward = host_class(module).forward
    *_, function = undecorated(forward)
    names = [name for name in function.__code__.co_names if re.match("_?apply_.*(rotary|rope)", name)]
    if not names or not _may_use(read_tree(function), names, module):
        return None
    by_keyword = _has_tables_by_keyword(function)
    rotations = tuple((name, identify_rotation(function.__globals__.get(name), by_keyword)) for name in names)
    return _rewrite(forward, rotations)


@functools.cache
def _has_tables_by_keyword(function: Forward) -> bool:
    return _BY_KEYWORD.removeprefix("X") in ast.unparse(read_tree(function))


def _may_use(node: ast.AST, names: list[str], module: nn.Module) -> bool:
    """Some layers of a model don't rotate, which an `if` on their settings decides."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and not any(isinstance(each, ast.Call) for each in ast.walk(node.test)):
        with contextlib.suppress(NameError, AttributeError):
            children = [*node.body] if eval(ast.unparse(node.test), {"self": module}) else [*node.orelse]
    return getattr(node, "id", None) in names or any(_may_use(child, names, module) for child in children)


@functools.cache
def _rewrite(forward: Forward, rotations: tuple[tuple[str, Rotation], ...]) -> Patch:
    source = Source(forward)
    for name, rotation in rotations:
        usual = _BY_KEYWORD if rotation.by_keyword else _ARGUMENTS[rotation.count, rotation.is_complex]
        calls = []
        for arguments in (usual, f"{usual}, unsqueeze_dim=DIM"):
            calls += source.replace(f"{name}({arguments})", f"FUSED({name}, {arguments})", rotation)
        if not calls:
            raise Skip(f"it calls {name} with other arguments")
    _share_input(source)
    return Patch("rotary", source.build())


def _project(x: Tensor, *layers: Any) -> tuple[Tensor, ...] | None:
    return project_together(x, layers) if is_served(x) and needs_gradient(x) and are_bare_linear(*layers) else None


def _share_input(source: Source) -> None:
    """Makes the projections one autograd node, if each runs once, outside any block, on the input as it came."""
    x = source.function.__code__.co_varnames[1]
    calls, lines = [f"self.{name}({x})" for name in _PROJECTIONS], list(map(ast.unparse, source.tree.body))
    places = [index for index, line in enumerate(lines) for call in calls if call in line]
    is_plain = (isinstance(source.tree.body[index], ast.Assign) and "if " not in lines[index] for index in places)
    if not all(len(source.find(call)) == 1 for call in calls) or not all(is_plain):
        return
    # Any other use up to there might write to it.
    uses = re.findall(rf"\b{x}\b(?!\.(?:shape|size|dtype|device)\b)", "\n".join(lines[: max(places) + 1]))
    if len(uses) == len(calls):
        for index, call in enumerate(calls):
            source.replace(call, f"_arcweld_projected[{index}] if _arcweld_projected else {call}")
        layers = ", ".join(f"self.{name}" for name in _PROJECTIONS)
        source.prepend(f"_arcweld_projected = FUSED({x}, {layers})", _project)
