"""Modules behind transformers' interface for experts, whose flags and `_apply_gate` say what they compute."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

import arcweld
from arcweld.integrations._transformers.dense_experts import are_dense
from arcweld.integrations._transformers.expert_loop import Loop, classify_loop
from arcweld.integrations._transformers.gates import Gate, read_gate
from arcweld.integrations._transformers.guards import UNSERVED, Skip, is_served, origin, warn_of_fallback
from arcweld.integrations._transformers.mlp import gate_kind, plan_mlp
from arcweld.integrations._transformers.source import Forward, undecorated
from arcweld.integrations._transformers.swap import Patch, host_class


def plan_experts(experts: Any) -> Patch | None:
    forward = host_class(experts).forward
    *decorators, _ = undecorated(forward)
    if len(decorators) != 1 or moe.ALL_EXPERTS_FUNCTIONS not in inspect.getclosurevars(forward).nonlocals.values():
        return None if are_dense(experts) else plan_mlp(experts)  # Dense ones are left to their block's patch.
    loop = classify_loop(forward.__wrapped__, experts.has_gate, experts.has_bias, experts.is_transposed)
    if cause := _obstacle(experts, forward.__wrapped__, loop):
        raise Skip(cause)
    return _patch(forward, loop, type(experts)._apply_gate)


def _obstacle(experts: Any, eager: Forward, loop: Loop) -> str | None:
    implementation = moe.ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation, eager)
    if not origin(implementation).startswith("transformers."):
        return "its implementation isn't one of transformers' own"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are spread over several ranks"
    if getattr(experts, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if implementation is eager and loop is Loop.UNKNOWN:
        return "its eager implementation has arithmetic that Arcweld doesn't know"
    if implementation is eager and loop is Loop.INLINES_THE_USUAL_GATE and origin(_class_gate(experts)) != moe.__name__:
        return "it has an _apply_gate that its eager implementation doesn't call"
    return None


def _class_gate(experts: Any) -> Any:
    """None if the instance has one of its own."""
    return None if "_apply_gate" in experts.__dict__ else type(experts)._apply_gate


@functools.cache
def _patch(host: Any, loop: Loop, apply_gate: Any) -> Patch:
    gate = _read(apply_gate)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 3:
            cause: str | None = "they are called with other arguments"
        elif not (cause := _obstacle(self, host.__wrapped__, loop)):
            x, first, down = args[0], self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
            if not (is_served(x) and is_served(first) and is_served(down)):
                cause = UNSERVED
            elif x.dtype == first.dtype == down.dtype or torch.is_autocast_enabled(x.device.type):
                return _run(self, gate if _class_gate(self) is apply_gate else None, first, down, *args).to(x.dtype)
        warn_of_fallback("experts", cause or "their weights' dtype isn't their input's")
        return host(self, *args, **kwargs)

    return Patch("experts", forward)


def _run(
    experts: Any, gate: Gate | None, first: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    if experts.is_transposed:
        first, down = first.mT, down.mT
    first_bias = down_bias = None
    if experts.has_bias:
        first_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    if gate is not None and experts.has_gate and (kind := gate_kind(gate, experts)):
        biases = {"gate_up_bias": first_bias, "down_bias": down_bias}
        return arcweld.moe_mlp(x, ids, weights, first, down, kind=kind, interleaved=gate.interleaved, **biases)
    plan = arcweld.moe_plan(ids, first.shape[0])
    projected = arcweld.grouped_linear(arcweld.moe_dispatch(x, plan), first, plan, first_bias)
    activated = experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
    return arcweld.moe_combine(arcweld.grouped_linear(activated, down, plan, down_bias), weights, plan)


def _read(apply_gate: Any) -> Gate | None:
    """None for a gate that has to run as it is."""
    try:
        gate = read_gate(apply_gate)
    except Skip:
        return None
    return None if gate.layers else gate
