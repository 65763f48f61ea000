"""An attention module's work round the attention call: its projections, the heads' norms and the rotation."""

import ast
import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import arcweld
from arcweld._dense.precisions import fits_fp8
from arcweld.integrations._transformers.guards import Skip, child_of, is_served
from arcweld.integrations._transformers.heads import Heads, read_heads
from arcweld.integrations._transformers.linear import children_as_linear, linear_children, project, route
from arcweld.integrations._transformers.norm import as_norm
from arcweld.integrations._transformers.rotation import Rotation, identify_rotation
from arcweld.integrations._transformers.source import Forward, Source, read_tree, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class

# The keyword by which a decoder layer hands over `Inputs` that it has made, with its own norm.
GIVEN = "_arcweld_given"
# A call's arguments, by the number of tensors that it rotates and whether its table is complex.
_ARGUMENTS = {(2, False): "Q, K, COS, SIN", (1, False): "X, COS, SIN", (2, True): "Q, K, TABLE"}
# An indexer's queries. Its pooled keys take tables that it gathers itself, which aren't known to hold each angle twice.
_BY_KEYWORD = "X, cos=cos, sin=sin"
# Heads that don't rotate may be cut anyhow, and the fused kernel has this width and its half.
_ANY_HEAD_DIM = 128
_FLATTENED_GATE = "G = G.reshape(*SHAPE, -1)"
_GATED_OUTPUT = "Y = Y.reshape(*SHAPE, -1).contiguous(); Y = Y * torch.sigmoid(G)"


class Inputs(NamedTuple):
    """Finished heads, `[B, S, heads, D]`, or else just the three layers' results. `residual` comes with a norm."""

    is_finished: bool
    q: Tensor
    k: Tensor
    v: Tensor
    residual: Tensor | None = None


class Pending(NamedTuple):
    """The output projection, which attention leaves to the layer that gave it its inputs."""

    module: Any
    x: Tensor


@dataclass(frozen=True, eq=False)
class Projector:
    """Makes the `Inputs` of one kind of attention module.

    Attributes:
        parameters: Those of `forward`, from the input on.
        shared: Three children that take the input as it came, or none. They serve if `heads` doesn't.
        settings: What reads each that `heads` depends on, and the value that it had.
        scope: Where `forward` finds its rotation.
    """

    parameters: tuple[str, ...]
    shared: tuple[str, ...]
    heads: Heads | None
    rotation: Rotation | None
    settings: tuple[tuple[Callable[[Any], Any], Any], ...]
    scope: dict[str, Any]

    def tables_among(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.heads is None:
            return None
        index = self.parameters.index(self.heads.tables)
        return args[index] if index < len(args) else kwargs.get(self.heads.tables)

    def __call__(self, module: nn.Module, x: Tensor, tables: Any, norm: arcweld.Norm | None = None) -> Inputs | None:
        if not is_served(x) or x.ndim not in (2, 3):
            return None
        # The compiler can't tell whether a table has been written to.
        if not torch.compiler.is_compiling() and (inputs := self._finish(module, x, tables, norm)) is not None:
            return inputs
        if not self.shared or (children := children_as_linear(module, self.shared)) is None:
            return None
        (q, k, v), precision = children
        head_dim = math.gcd(_ANY_HEAD_DIM, q.weight.shape[0], k.weight.shape[0], v.weight.shape[0])
        none = x.new_empty((x.shape[-2], 0))
        results = arcweld.attention_inputs(
            x, q, k, v, none, none, head_dim=head_dim, norm=norm, return_residual=norm is not None, precision=precision
        )
        return Inputs(False, *(each.flatten(-2) for each in results[:3]), *results[3:])

    def _finish(self, module: nn.Module, x: Tensor, tables: Any, norm: arcweld.Norm | None) -> Inputs | None:
        heads, rotation = self.heads, self.rotation
        if heads is None or rotation is None or any(read(module) != value for read, value in self.settings):
            return None
        if (angles := rotation.angles_for(self.scope.get(heads.function), tables, x)) is None:
            return None
        options: dict[str, Any] = {"head_dim": heads.head_dim, "interleaved": rotation.pairing != "halves"}
        for option, name in zip(("q_norm", "k_norm"), heads.norms, strict=True):
            if name is not None:
                options[option] = as_norm(child_of(module, name), heads.head_dim)
                if options[option] is None:
                    return None
        if (children := children_as_linear(module, heads.layers)) is None:
            return None
        layers, options["precision"] = children
        if heads.cuts and options["precision"] and not fits_fp8(*heads.cuts):
            return None
        q, k, v = _cut(layers[0], *heads.cuts) if heads.cuts else layers
        return Inputs(
            True, *arcweld.attention_inputs(x, q, k, v, *angles, norm=norm, return_residual=norm is not None, **options)
        )


def _cut(merged: arcweld.Linear, keys: int, values: int) -> list[arcweld.Linear]:
    """By one split, whose backward is one concatenation."""
    weight, bias, lora = merged
    sizes = [keys, values - keys, weight.shape[0] - values]
    biases = [None] * 3 if bias is None else torch.split(bias, sizes)
    loras = [None] * 3 if lora is None else [lora._replace(b=b) for b in torch.split(lora.b, sizes)]
    return [arcweld.Linear(*each) for each in zip(torch.split(weight, sizes), biases, loras, strict=True)]


def plan_attention(module: nn.Module) -> Patch | None:
    forward = host_class(module).forward
    *_, function = undecorated(forward)
    if not (names := [name for name in function.__code__.co_names if re.match("_?apply_.*(rotary|rope)", name)]):
        return None
    tree, by_keyword, rotations = read_tree(function), _has_tables_by_keyword(function), {}
    if _may_use(tree, names, module):
        rotations = {name: identify_rotation(function.__globals__.get(name), by_keyword) for name in names}
    heads = read_heads(tree, module, rotations) if rotations else None
    return _rewrite(forward, tuple(rotations.items()), linear_children(module), heads)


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
def _rewrite(
    forward: Forward, rotations: tuple[tuple[str, Rotation], ...], children: tuple[str, ...], heads: Heads | None
) -> Patch:
    source = Source(forward)
    for name, rotation in rotations:
        usual = _BY_KEYWORD if rotation.by_keyword else _ARGUMENTS[rotation.count, rotation.is_complex]
        calls = []
        for arguments in (usual, f"{usual}, unsqueeze_dim=DIM"):
            calls += source.replace(f"{name}({arguments})", f"FUSED({name}, {arguments})", rotation)
        if not calls:
            raise Skip(f"it calls {name} with other arguments")
    layers = tuple(name for name in children if source.find(f"self.{name}(X)"))
    projector = _take_inputs(source, layers, heads, None if heads is None else dict(rotations)[heads.function])
    route(source, layers)
    _fuse_output_gate(source)
    return Patch("rotary" if rotations else None, source.build(), layers, projector)


def _fuse_output_gate(source: Source) -> None:
    """The gate is half of each head of the queries' projection, so flattening it would copy it."""
    flattened, gated = source.find(_FLATTENED_GATE), source.find(_GATED_OUTPUT)
    if len(gated) != 1 or [match["G"] for match in flattened] != [gated[0]["G"]]:
        return
    # It is set once, and read in these two places.
    if (
        len(re.findall(rf"\b{gated[0]['G']}\b", ast.unparse(source.tree))) == 4
        and flattened[0]["SHAPE"] == gated[0]["SHAPE"]
    ):
        source.replace(_FLATTENED_GATE, "pass")
        source.replace(_GATED_OUTPUT, "Y = FUSED(Y, G, SHAPE)", _gate_output)


def _gate_output(out: Tensor, gate: Tensor, tokens: tuple[int, ...]) -> Tensor:
    if is_served(out) and is_served(gate) and (out.dtype, out.shape) == (gate.dtype, gate.shape):
        return arcweld.gated_activation(gate, out, "sigmoid").reshape(*tokens, -1)
    return out.reshape(*tokens, -1) * torch.sigmoid(gate.reshape(*tokens, -1))


def _take_inputs(
    source: Source, layers: tuple[str, ...], heads: Heads | None, rotation: Rotation | None
) -> Projector | None:
    """Has `forward` use `Inputs`. Returns their maker if a decoder layer may make them in its place."""
    parameters = tuple(each.arg for each in source.tree.args.args[1:])
    if not parameters:
        return None
    x, shared = parameters[0], _find_shared(source, parameters[0], layers)
    if heads is None and not shared:
        return None
    settings = tuple((operator.attrgetter(path), value) for path, value in (heads.settings if heads else ()))
    projector = Projector(parameters, shared, heads, rotation, settings, source.function.__globals__)

    # Such a layer passes the input from before its norm, which has only the shape and the device in common.
    uses = _count_uses(x, ast.unparse(ast.Module(source.tree.body, [])), "shape|size|device")
    keywords = source.tree.args.kwarg
    may_be_given = source.is_undecorated and uses == len(heads.layers if heads else shared)
    for index, name in enumerate(shared, 1):
        call = f"self.{name}({x})"
        source.replace(call, f"{call} if _arcweld_inputs is None else _arcweld_inputs[{index}]")
    if heads is not None:
        results = (
            f"{name} = _arcweld_inputs[{index}]{'.transpose(1, 2)' * has_heads_first}"
            for index, (name, has_heads_first) in enumerate(heads.results, 1)
        )
        condition = "_arcweld_inputs is not None and _arcweld_inputs.is_finished"
        source.bypass(heads.length, condition, [*heads.kept, *results])
    made = f"FUSED(self, {x}, {heads.tables if heads else None})"
    if not may_be_given or keywords is None:
        source.prepend(f"_arcweld_inputs = {made}", projector)
        return None
    source.prepend(f"_arcweld_inputs = {made} if {GIVEN} is None else {GIVEN}", projector)
    source.prepend(f"{GIVEN} = {keywords.arg}.pop({GIVEN!r}, None)", None)
    ending = "Y = self.LAYER(Y); return Y, W"
    if (match := source.ending(ending)) and match["LAYER"] in layers and not _count_uses(match["Y"], match["W"]):
        source.replace(ending, f"return FUSED(self.LAYER, Y, {GIVEN}), W", _project_output)
    return projector


def _project_output(module: Any, x: Tensor, given: Inputs | None) -> Any:
    return project(module, x) if given is None else Pending(module, x)


def _count_uses(name: str, text: str, harmless_attributes: str = "shape") -> int:
    return len(re.findall(rf"\b{name}\b(?!\.(?:{harmless_attributes})\b)", text))


def _find_shared(source: Source, x: str, layers: tuple[str, ...]) -> tuple[str, ...]:
    """The first three layers that take the input, if each runs once, outside any block, on the input as it came."""
    lines = list(map(ast.unparse, source.tree.body))
    calls = [(index, name) for index, line in enumerate(lines) for name in re.findall(rf"\bself\.(\w+)\({x}\)", line)]
    if len(calls := calls[:3]) < 3:
        return ()
    for index, name in calls:
        is_plain = isinstance(source.tree.body[index], ast.Assign) and not re.search(r"\b(if|for) ", lines[index])
        if not is_plain or name not in layers or len(source.find(f"self.{name}({x})")) != 1:
            return ()
    # Any other use up to there might write to it.
    uses = _count_uses(x, "\n".join(lines[: calls[-1][0] + 1]), "shape|size|dtype|device")
    return tuple(name for _, name in calls) if uses == 3 else ()
