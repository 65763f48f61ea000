"""A gated delta net: its rule in chunks and in decoding, its convolution, and its projections."""

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld.integrations._transformers.guards import UNSERVED, Skip, agree, is_served, probing, warn_of_fallback
from arcweld.integrations._transformers.host_function import HostFunction
from arcweld.integrations._transformers.linear import linear_children, route
from arcweld.integrations._transformers.short_conv import Convolution, packing_obstacle
from arcweld.integrations._transformers.source import Forward, Source, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class

_STEP, _CHUNKED = "torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"
_PART = "the delta rule"
_KEYWORDS = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
_LARGEST_KEY, _LARGEST_VALUE = 256, 1024
_REPEATS = """
if self.num_v_heads // self.num_k_heads > 1:
    Q = Q.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
    K = K.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
"""

_Found = TypeVar("_Found")


def plan_delta_rule(layer: nn.Module) -> Patch:
    forward = host_class(layer).forward
    if getattr(layer, "head_k_dim", 0) > _LARGEST_KEY or getattr(layer, "head_v_dim", 0) > _LARGEST_VALUE:
        raise Skip(f"its heads are larger than {_LARGEST_KEY} × {_LARGEST_VALUE}")
    step = HostFunction.called_by(forward, _STEP)
    chunked = _or_reason(HostFunction.called_by, forward, _CHUNKED)
    conv = _or_reason(Convolution.called_by, forward, undecorated(forward)[-1].__code__.co_names)
    return _rewrite(forward, step, chunked, conv, linear_children(layer))


def _or_reason(attempt: Callable[..., _Found], *args: Any) -> _Found | str:
    try:
        return attempt(*args)
    except Skip as reason:
        return str(reason)


@functools.cache
def _rewrite(
    forward: Forward,
    step: HostFunction,
    chunked: HostFunction | str,
    conv: Convolution | str,
    children: tuple[str, ...],
) -> Patch:
    """The chunked rule and the convolution may each stay the host's, and are then the reason for that."""
    source = Source(forward)
    if not _is_known(source, step, _decode, tokens=1):
        raise Skip("its decode step isn't the one that Arcweld has")
    if not isinstance(chunked, str) and not _is_known(source, chunked, _scan, tokens=70):
        chunked = "its chunked rule isn't the one that Arcweld has"
    repeats = not isinstance(chunked, str) and _drop_repeats(source)
    _redirect(source, step, _decode, repeats)
    if not isinstance(chunked, str):
        _redirect(source, chunked, _scan, repeats)
        # Newer releases take off the last tokens, whose states a cache may want. With none, these would still copy.
        source.replace("torch.tensor_split(X, [N], dim=1)", "FUSED(X, N)", _split)
        source.replace("torch.cat(all_outputs, dim=1)", "FUSED(all_outputs)", _join)
    if not isinstance(conv, str):
        conv = _or_reason(conv.rewrite, source) or conv

    kept = chunked, conv if isinstance(conv, str) else conv.conv
    reasons = [
        each if isinstance(each, str) else f"an installed kernel runs its {each.name}"
        for each in kept
        if isinstance(each, str) or each.kernel_devices
    ]
    layers = route(source, children)
    return Patch("delta_rule", source.build(), layers, skipped="; ".join(reasons) or None)


def _is_known(source: Source, host: HostFunction, ours: Callable[..., Any], tokens: int) -> bool:
    calls = [match["..."] for match in source.find(f"{host.name}(...)")]
    if not calls or not all(f" {name}=" in call for call in calls for name in _KEYWORDS):
        return False
    with probing() as generator:
        random = functools.partial(torch.rand, generator=generator, dtype=torch.float32)
        (query, key), value = random(2, 2, tokens, 3, 8) - 0.5, random(2, tokens, 3, 4)
        values = -random(2, tokens, 3) / tokens, random(2, tokens, 3), random(2, 3, 8, 4), True, True
        options = dict(zip(_KEYWORDS, values, strict=True))
        return all(map(agree, ours(query, key, value, **options), host.plain(query, key, value, **options)))


def _drop_repeats(source: Source) -> bool:
    """Older releases repeat q and k for the value heads. That can wait, if nothing but the two rules sees it."""
    if len(matches := source.find(_REPEATS)) != 1:
        return False
    names = matches[0]["Q"], matches[0]["K"]
    first = ast.unparse(ast.parse(_REPEATS.replace("Q", names[0]).replace("K", names[1])))
    texts = [ast.unparse(statement) for statement in source.tree.body]
    if first not in texts:
        return False
    later = [node for statement in source.tree.body[texts.index(first) + 1 :] for node in ast.walk(statement)]
    calls = [node for node in later if isinstance(node, ast.Call) and ast.unparse(node.func) in (_STEP, _CHUNKED)]
    uses = {node for node in later if isinstance(node, ast.Name) and node.id in names}
    is_unseen = uses == {argument for call in calls for argument in call.args[:2]}
    return is_unseen and bool(source.replace(_REPEATS, "pass"))


def _redirect(source: Source, host: HostFunction, ours: Callable[..., Any], repeats: bool) -> None:
    is_step = ours is _decode

    def rule(layer: nn.Module, function: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        state, bounds = options["initial_state"], options.get("cu_seqlens")
        inputs = query, key, value, options["g"], options["beta"], *(() if state is None else (state,))
        if is_step:
            is_ours = state is not None and bounds is None and not needs_gradient(*inputs)
        else:  # The chunked rule is composed, and a kernel of the host's is faster.
            is_ours = not host.has_kernel(layer, query)
        if host.is_intact(function, _PART) and is_ours:
            cause = packing_obstacle(query, bounds, options) if all(map(is_served, inputs)) else UNSERVED
            if cause is None:
                return ours(query, key, value, **options)
            warn_of_fallback(_PART, cause)
        if repeats and (group := value.shape[2] // query.shape[2]) > 1:
            query, key = query.repeat_interleave(group, dim=2), key.repeat_interleave(group, dim=2)
        return function(query, key, value, **options)

    source.replace(f"{host.name}(...)", f"FUSED(self, {host.name}, ...)", rule)


def _decode(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The cache may keep the old state to roll back to, so the new one is apart."""
    state, l2norm = options["initial_state"], options["use_qk_l2norm_in_kernel"]
    states = state.new_empty((state.shape[0], query.shape[1], *state.shape[1:]))
    inputs = query, key, value, options["g"], options["beta"], state
    out = arcweld.gated_delta_rule(*inputs, state_layout="kv", l2norm=l2norm, update_state=False, step_states=states)
    return out, states[:, -1]


def _scan(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    bounds = options.get("cu_seqlens")
    scan = arcweld.chunked_delta_rule(
        *(query, key, value, options["g"], options["beta"]),
        cu_seqlens=None if bounds is None else bounds.to(query.device),
        initial_state=options["initial_state"],
        return_state=options["output_final_state"],
        state_layout="kv",
        l2norm=options["use_qk_l2norm_in_kernel"],
    )
    return scan.out, scan.state


def _split(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    return x if length == x.shape[1] else x[:, :length], x[:, length:]


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
