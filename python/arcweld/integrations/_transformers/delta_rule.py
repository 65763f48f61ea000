"""The decode step of a gated delta rule, and that layer's projections."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld.integrations._transformers.formula import Formula, unwrap_kernel
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    agree,
    is_served,
    origin,
    probing,
    warn_of_fallback,
)
from arcweld.integrations._transformers.linear import linear_children, route
from arcweld.integrations._transformers.source import Forward, Source, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class

_STEP = "torch_recurrent_gated_delta_rule"
_KEYWORDS = ("g", "beta", "initial_state", "use_qk_l2norm_in_kernel")
_LARGEST_KEY, _LARGEST_VALUE = 256, 1024


def plan_delta_rule(layer: nn.Module) -> Patch:
    forward = host_class(layer).forward
    step = undecorated(forward)[-1].__globals__.get(_STEP)
    if getattr(layer, "head_k_dim", 0) > _LARGEST_KEY or getattr(layer, "head_v_dim", 0) > _LARGEST_VALUE:
        raise Skip(f"its heads are larger than {_LARGEST_KEY} × {_LARGEST_VALUE}")
    if step is None:
        raise Skip(f"it doesn't decode with {_STEP}")
    *_, plain = undecorated(unwrap_kernel(step))
    helpers = {name: plain.__globals__.get(name) for name in plain.__code__.co_names}
    helpers = {name: helper for name, helper in helpers.items() if inspect.isfunction(helper)}
    if not all(origin(each).startswith("transformers.") for each in (plain, *helpers.values())):
        raise Skip(f"something has replaced {_STEP} or one of its helpers")
    formula = Formula(helpers=tuple((plain, *each) for each in helpers.items()))
    return _rewrite(forward, step, plain, formula, linear_children(layer))


@functools.cache
def _rewrite(forward: Forward, step: Any, plain: Forward, formula: Formula, children: tuple[str, ...]) -> Patch:
    def decode(function: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        inputs = query, key, value, options["g"], options["beta"], options["initial_state"]
        if function is not step or not formula.is_intact():
            warn_of_fallback("the delta rule", f"something has replaced {_STEP} or one of its helpers")
        elif inputs[-1] is not None and options.get("cu_seqlens") is None and not needs_gradient(*inputs):
            if all(map(is_served, inputs)):
                return _step(inputs, options["use_qk_l2norm_in_kernel"])
            warn_of_fallback("the delta rule", UNSERVED)
        return function(query, key, value, **options)

    source = Source(forward)
    calls = [match["..."] for match in source.replace(f"{_STEP}(...)", f"FUSED({_STEP}, ...)", decode)]
    if not calls or not all(f" {name}=" in call for call in calls for name in _KEYWORDS) or not _agrees(plain):
        raise Skip("its decode step isn't the one that Arcweld has")
    layers = route(source, children)
    return Patch("delta_rule", source.build(), layers)


def _step(inputs: Any, l2norm: bool) -> tuple[Tensor, Tensor]:
    """The cache may keep the old state to roll back to, so the new one is apart."""
    query, *_, state = inputs
    states = state.new_empty((state.shape[0], query.shape[1], *state.shape[1:]))
    out = arcweld.gated_delta_rule(*inputs, state_layout="kv", l2norm=l2norm, update_state=False, step_states=states)
    return out, states[:, -1]


def _agrees(step: Forward) -> bool:
    with probing() as generator:
        random = functools.partial(torch.rand, generator=generator, dtype=torch.float32)
        (query, key), value, state = random(2, 2, 1, 3, 8), random(2, 1, 3, 4), random(2, 3, 8, 4)
        g, beta = -random(2, 1, 3), random(2, 1, 3)
        ours = _step((query, key, value, g, beta, state), True)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return all(map(agree, ours, step(query, key, value, g=g, beta=beta, **options)))
