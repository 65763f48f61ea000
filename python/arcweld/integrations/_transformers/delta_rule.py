"""A gated delta net: its rule in chunks and in decoding, its convolution, and its projections."""

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld._linear_attention.fused import HEAD_SIZE
from arcweld._linear_attention.merged import gdn_chunked_merged
from arcweld.integrations._transformers.delta_gates import finish_gates, put_off_gates
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    agree,
    constant,
    is_served,
    probing,
    warn_of_fallback,
)
from arcweld.integrations._transformers.host_function import HostFunction
from arcweld.integrations._transformers.linear import linear_children, route
from arcweld.integrations._transformers.projections import share_input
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
    sizes = getattr(layer, "head_k_dim", 0), getattr(layer, "head_v_dim", 0)
    has_own_kernel = any(_has_own_kernel(each, *sizes) for each in layer.parameters())
    return _rewrite(forward, step, chunked, conv, linear_children(layer), has_own_kernel)


def _has_own_kernel(x: Tensor, key_size: int, value_size: int) -> bool:
    return x.dtype == torch.bfloat16 and key_size == value_size == HEAD_SIZE and _is_hopper(x.device)


@constant
def _is_hopper(device: torch.device) -> bool:
    return arcweld.backend(device) == "hopper"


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
    has_own_kernel: bool,
) -> Patch:
    """The chunked rule and the convolution may each stay the host's, and are then the reason for that."""
    source = Source(forward)
    if not _is_known(source, step, _decode, tokens=1):
        raise Skip("its decode step isn't the one that Arcweld has")
    if not isinstance(chunked, str) and not _is_known(source, chunked, _scan, tokens=70):
        chunked = "its chunked rule isn't the one that Arcweld has"
    repeats = not isinstance(chunked, str) and _drop_repeats(source)
    has_raw_gates = not isinstance(chunked, str) and put_off_gates(source, (_STEP, _CHUNKED))
    _redirect(source, step, _decode, repeats, has_raw_gates)
    if not isinstance(chunked, str):
        _redirect(source, chunked, _scan, repeats, has_raw_gates)
        # Newer releases take off the last tokens, whose states a cache may want. With none, these would still copy.
        source.replace("torch.tensor_split(X, [N], dim=1)", "FUSED(X, N)", _split)
        source.replace("torch.cat(all_outputs, dim=1)", "FUSED(all_outputs)", _join)
    if not isinstance(conv, str):
        conv = _or_reason(conv.rewrite, source) or conv

    kept = chunked, conv if isinstance(conv, str) else conv.conv
    reasons = [
        each if isinstance(each, str) else f"an installed kernel runs its {each.name}"
        for each in kept
        if isinstance(each, str) or (each.kernel_devices and not (each is chunked and has_own_kernel))
    ]
    routed = *share_input(source, children), *route(source, children)
    layers = tuple(name for name in children if name in routed)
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


def _redirect(source: Source, host: HostFunction, ours: Callable[..., Any], repeats: bool, has_raw_gates: bool) -> None:
    is_step = ours is _decode

    def rule(layer: nn.Module, function: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        state, bounds = options["initial_state"], options.get("cu_seqlens")
        inputs = query, key, value, options["g"], options["beta"], *(() if state is None else (state,))
        parameters: tuple[Any, ...] = (layer.A_log, layer.dt_bias) if has_raw_gates else ()
        if is_step:
            is_ours = state is not None and bounds is None and not needs_gradient(*inputs, *parameters)
        else:
            is_ours = not _gives_way(host, layer, query, value)
        is_ours = host.is_intact(function, _PART) and is_ours
        if is_ours:
            cause = packing_obstacle(query, bounds, options) if all(map(is_served, inputs)) else UNSERVED
            if cause is not None:
                warn_of_fallback(_PART, cause)
                is_ours = False
        if has_raw_gates:
            if is_ours and not is_step and all(map(is_served, parameters)):
                return _scan_with_gates(query, key, value, (options["g"], options["beta"], *parameters), options)
            options.update(finish_gates(layer, options["g"], options["beta"]))
        if is_ours:
            return ours(query, key, value, **options)
        if repeats and (group := value.shape[2] // query.shape[2]) > 1:
            query, key = query.repeat_interleave(group, dim=2), key.repeat_interleave(group, dim=2)
        return function(query, key, value, **options)

    source.replace(f"{host.name}(...)", f"FUSED(self, {host.name}, ...)", rule)


def _gives_way(host: HostFunction, layer: nn.Module, query: Tensor, value: Tensor) -> bool:
    """To a kernel that the user chose. To one that is merely installed, only where Arcweld's rule is composed."""
    if host.has_hub_kernel(layer):
        return True
    return host.has_kernel(layer, query) and not _has_own_kernel(query, query.shape[-1], value.shape[-1])


def _decode(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The cache may keep the old state to roll back to, so the new one is apart."""
    state, l2norm = options["initial_state"], options["use_qk_l2norm_in_kernel"]
    states = state.new_empty((state.shape[0], query.shape[1], *state.shape[1:]))
    inputs = query, key, value, options["g"], options["beta"], state
    out = arcweld.gated_delta_rule(*inputs, state_layout="kv", l2norm=l2norm, update_state=False, step_states=states)
    return out, states[:, -1]


def _scan(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    inputs = query, key, value, options["g"], options["beta"]
    scan = arcweld.chunked_delta_rule(*inputs, state_layout="kv", **_scan_options(query, options))
    return scan.out, scan.state


def _scan_with_gates(
    query: Tensor, key: Tensor, value: Tensor, gates: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    options = _scan_options(query, options)
    if (whole := _whole_of(query, key, value)) is None:
        scan = arcweld.gdn_chunked(query, key, value, *gates, state_layout="kv", **options)
    else:
        scan = gdn_chunked_merged(whole, gates, key_heads=key.shape[2], key_size=key.shape[3], **options)
    return scan.out, scan.state


def _scan_options(query: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    bounds = options.get("cu_seqlens")
    return {
        "cu_seqlens": None if bounds is None else bounds.to(query.device),
        "initial_state": options["initial_state"],
        "return_state": options["output_final_state"],
        "l2norm": options["use_qk_l2norm_in_kernel"],
    }


def _whole_of(*parts: Tensor) -> Tensor | None:
    """The `[B, T, C]` that they are all of, as heads side by side. Only a gradient gains by it."""
    if torch.compiler.is_compiling() or not needs_gradient(*parts):
        return None
    whole, first = parts[0]._base, 0
    if whole is None or whole.ndim != 3 or not whole.requires_grad:
        return None
    for part in parts:
        strides = *whole.stride()[:2], part.shape[3] * whole.stride(2), whole.stride(2)
        is_spaced_alike = all(
            size == 1 or a == b for size, a, b in zip(part.shape, part.stride(), strides, strict=True)
        )
        is_next = part.storage_offset() == whole.storage_offset() + first * whole.stride(2)
        if not (part._base is whole and part.shape[:2] == whole.shape[:2] and is_spaced_alike and is_next):
            return None
        first += part.shape[2] * part.shape[3]
    return whole if first == whole.shape[2] else None


def _split(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    return x if length == x.shape[1] else x[:, :length], x[:, length:]


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
