"""Modules behind transformers' interface for experts, whose flags and `_apply_gate` say what they compute."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

import arcweld
from arcweld.integrations._transformers.guards import UNSERVED, Skip, is_served, origin, warn_of_fallback
from arcweld.integrations._transformers.mlp import activation_kind, plan_mlp
from arcweld.integrations._transformers.source import Forward, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class


def plan_experts(experts: Any) -> Patch | None:
    forward = host_class(experts).forward
    *decorators, _ = undecorated(forward)
    if len(decorators) != 1 or moe.ALL_EXPERTS_FUNCTIONS not in inspect.getclosurevars(forward).nonlocals.values():
        return plan_mlp(experts)
    if cause := _obstacle(experts, forward.__wrapped__):
        raise Skip(cause)
    return _patch(forward)


def _obstacle(experts: Any, eager: Forward) -> str | None:
    implementation = moe.ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation, eager)
    if not origin(implementation).startswith("transformers."):
        return "its implementation isn't one of transformers' own"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are spread over several ranks"
    if getattr(experts, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if implementation is eager and experts.has_gate and not _has_gate_of(experts, eager):
        return "something has replaced its _apply_gate, which the eager implementation may not call"
    return None


def _has_gate_of(experts: Any, eager: Forward) -> bool:
    return origin(experts._apply_gate) in (moe.__name__, origin(eager))


@functools.cache
def _patch(host: Any) -> Patch:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 3:
            cause: str | None = "they are called with other arguments"
        elif not (cause := _obstacle(self, host.__wrapped__)):
            x, first, down = args[0], self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
            if not (is_served(x) and is_served(first) and is_served(down)):
                cause = UNSERVED
            elif x.dtype == first.dtype == down.dtype or torch.is_autocast_enabled(x.device.type):
                return _run(self, first, down, *args).to(x.dtype)
        warn_of_fallback("experts", cause or "their weights' dtype isn't their input's")
        return host(self, *args, **kwargs)

    return Patch("experts", forward)


def _run(experts: Any, first: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if experts.is_transposed:
        first, down = first.mT, down.mT
    if experts.has_gate and not experts.has_bias and (kind := _fused_kind(experts)):
        return arcweld.moe_mlp(x, ids, weights, first, down, kind=kind)
    first_bias = down_bias = None
    if experts.has_bias:
        first_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    plan = arcweld.moe_plan(ids, first.shape[0])
    projected = arcweld.grouped_linear(arcweld.moe_dispatch(x, plan), first, plan, first_bias)
    activated = experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
    return arcweld.moe_combine(arcweld.grouped_linear(activated, down, plan, down_bias), weights, plan)


def _fused_kind(experts: nn.Module) -> str | None:
    """The activation, if the gate is the usual `f(first half) * second half`."""
    is_usual = origin(type(experts)._apply_gate) == moe.__name__ and "_apply_gate" not in experts.__dict__  # type: ignore[attr-defined]
    return activation_kind(experts.act_fn) if is_usual else None
