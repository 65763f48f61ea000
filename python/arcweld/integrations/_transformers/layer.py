"""A decoder layer, which runs its norms and its residual sums inside its children's ops wherever no hook can tell."""

import ast
import functools
import re
from typing import Any

from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.attention import GIVEN, Pending, Projector
from arcweld.integrations._transformers.gates import Gate
from arcweld.integrations._transformers.guards import (
    Skip,
    constant,
    has_more_than_forward_hooks,
    is_hooked,
    is_served,
    origin,
)
from arcweld.integrations._transformers.linear import as_linear, can_add, project
from arcweld.integrations._transformers.lora import is_idle
from arcweld.integrations._transformers.mlp import Mlp, as_mlp
from arcweld.integrations._transformers.norm import absorbable, add_and_normalise, as_input_norm, normalise_and_pass
from arcweld.integrations._transformers.precision import precision_of
from arcweld.integrations._transformers.source import Forward, Match, Source
from arcweld.integrations._transformers.swap import Patch, host_class, running_patch

_SUM = "H = R + X; R = H; H = self.{}(H)"
_ATTEND = "R = H; H = self.{}(H); H, W = self.ATTENTION(...)"
_ATTENDED = "(H, W), R = FUSED(self.{}, self.ATTENTION, H, ...)"
# All that follows attention, without a dropout on each branch and with one.
_FEEDS = {
    "H = R + H; R = H; H = self.{0}(H); H = self.MLP(H); H = R + H": "H, R = FUSED(R, H, self.{0}, self.MLP)",
    "H = R + self.BEFORE(H); R = H; H = self.{0}(H); H = self.MLP(H); H = R + self.AFTER(H)": (
        "H, R = FUSED(R, H, self.{0}, self.MLP, self.BEFORE, self.AFTER)"
    ),
}


@constant
def _reads_second_result(hook: Any) -> bool:
    cells = zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)
    values = {name: cell.cell_contents for name, cell in cells}
    return values.get("index") == 1 and values.get("key", "hidden_states") != "hidden_states"


def _projector_of(attention: Any) -> Projector | None:
    """If nothing looks at its input or its first result. transformers' own hook records only the attention weights."""
    patch = running_patch(attention)
    if patch is None or not isinstance(patch.plan, Projector):
        return None
    if attention._forward_pre_hooks or has_more_than_forward_hooks(attention):
        return None
    for hook in attention._forward_hooks.values():
        if origin(hook) != "transformers.utils.output_capturing" or not _reads_second_result(hook):
            return None
    return patch.plan


def _attend(keyword: str, defers: bool, norm: Any, attention: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Attention's results for `norm(x)`, and the residual. `x` is the call's `keyword`, or else its first argument.

    If it `defers`, the first result may be `Pending`.
    """
    projector, inputs = _projector_of(attention), None
    is_input = projector is not None and keyword in ("", projector.parameters[0])
    if projector is not None and is_input and (absorbed := as_input_norm(norm, x)) is not None:
        inputs = projector(attention, x, projector.tables_among(args, kwargs), absorbed)
    if inputs is None:
        if not keyword:
            return attention(norm(x), *args[1:], **kwargs), x
        kwargs[keyword] = norm(x)
        return attention(*args, **kwargs), x
    kwargs[GIVEN] = inputs
    out, weights = attention(*args, **kwargs)
    return (out if defers else _finish(out), weights), inputs.residual


def _finish(out: Any) -> Any:
    return project(out.module, out.x) if isinstance(out, Pending) else out


def _mlp_of(module: Any) -> Mlp | None:
    patch = running_patch(module)
    return (
        None if patch is None or not isinstance(patch.plan, Gate) or is_hooked(module) else as_mlp(patch.plan, module)
    )


def _feed(residual: Tensor, out: Any, norm: Any, mlp: Any, before: Any = None, after: Any = None) -> tuple[Any, Any]:
    """The layer's result, and the sum of `residual` and attention's result `out`."""
    if isinstance(out, Pending) and (before is None or is_idle(before)) and (after is None or is_idle(after)):
        # Without an MLP that takes the norm, the sum is cheaper inside that norm than inside the product.
        block = _mlp_of(mlp)
        absorbed = None if block is None else as_input_norm(norm, residual)
        layer = None if absorbed is None or not is_served(out.x) else as_linear(out.module)
        if block and layer and can_add(residual, out.x, layer) and can_add(residual, residual, block.down):
            weight, bias, lora = layer
            total = arcweld.linear(
                out.x, weight, bias, lora=lora, residual=residual, precision=precision_of(out.module)
            )
            return block.run(total, absorbed, total), total
    out = _finish(out)
    normed, total = add_and_normalise(residual, out if before is None else before(out), norm)
    block = _mlp_of(mlp) if after is None or is_idle(after) else None
    if block is not None and is_served(normed) and can_add(total, normed, block.down):
        return block.run(normed, None, total), total
    out = mlp(normed)
    return total + (out if after is None else after(out)), total


def plan_layer(layer: nn.Module) -> Patch:
    """Its norms must have had their turn."""
    patch, norms = _rewrite(host_class(layer).forward)
    if not all(isinstance(norm := getattr(layer, name, None), nn.Module) and absorbable(norm) for name in norms):
        raise Skip("the norm after its residual sum is hooked, wrapped or not an RMSNorm that Arcweld runs")
    return patch


@functools.cache
def _rewrite(forward: Forward) -> tuple[Patch, list[str]]:
    source = Source(forward)
    norms = [match["CHILD"] for match in source.find(_SUM.format("CHILD")) if "norm" in match["CHILD"]]
    if not norms:
        raise Skip("it has no residual sum that goes straight into a norm")
    feeds = {pattern.format(name): fused.format(name) for name in norms for pattern, fused in _FEEDS.items()}
    matches = [match for match in source.find(_ATTEND.format("CHILD")) if match["CHILD"] not in norms]
    if len(matches) == 1 and (keyword := _input_keyword(source, matches[0])) is not None:
        attend, attended = (each.format(matches[0]["CHILD"]) for each in (_ATTEND, _ATTENDED))
        for feed in feeds:
            source.replace(f"{attend}; {feed}", f"{attended}; {feed}", functools.partial(_attend, keyword, True))
        source.replace(attend, attended, functools.partial(_attend, keyword, False))
    for feed, fused in feeds.items():
        source.replace(feed, fused, _feed)
    for name in norms:
        source.replace(_SUM.format(name), f"H, R = FUSED(R, X, self.{name})", add_and_normalise)
    # As in a hybrid's layer, which chooses its attention after the norm.
    opening = ast.unparse(ast.Module(source.tree.body[:2], []))
    if (match := re.fullmatch(r"(\w+) = (\w+)\n\2 = self\.(\w*norm\w*)\(\2\)", opening)) and not _is_written(
        source, match[1]
    ):
        source.replace(f"R = H; H = self.{match[3]}(H)", f"H, R = FUSED(self.{match[3]}, H)", normalise_and_pass)
    return Patch("residual", source.build()), norms


def _input_keyword(source: Source, match: Match) -> str | None:
    """The one by which attention gets the norm's result, or "" for its first place. None if the call isn't plain."""
    call: Any = ast.parse(f"call({match['...']})", mode="eval").body
    arguments = [("", each) for each in call.args] + [(each.arg or "**", each.value) for each in call.keywords]
    if not all(isinstance(value, ast.Name | ast.Constant) for _, value in arguments):
        return None
    places = [index for index, (_, value) in enumerate(arguments) if ast.unparse(value) in (match["H"], match["R"])]
    if len(places) != 1 or ast.unparse(arguments[places[0]][1]) != match["H"] or (call.args and places[0] > 0):
        return None
    return None if _is_written(source, match["R"]) else arguments[places[0]][0]


def _is_written(source: Source, residual: str) -> bool:
    """Autograd lets nobody write to the residual that an op has passed on."""
    return bool(re.search(rf"\b{residual}(\[.*\] =|(\[.*\])? \S+= |\.\w+_\()", ast.unparse(source.tree)))
