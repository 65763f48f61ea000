"""Blocks like Llama 4's, in which every expert sees every token, scaled by the router's score.

All but k of a token's scores are 0, and an expert without biases turns 0 into 0. So only those k need to run. That
takes knowing three modules: the block, its router and its experts.
"""

import ast
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    has_other_call,
    is_hooked,
    is_served,
    origin,
    runs_class_forward,
    warn_of_fallback,
)
from arcweld.integrations._transformers.mlp import activation_kind
from arcweld.integrations._transformers.source import Forward, Match, Source
from arcweld.integrations._transformers.swap import Patch, host_class

_ROUTER = """
L = super().forward(X)
V, I = torch.topk(L, self.K, dim=1)
S = torch.full_like(L, float('-inf')).scatter_(1, I, V)
S = torch.nn.functional.sigmoid(S.float()).to(S.dtype)
return S, L
"""
_EXPERTS = """
X = X.view(self.FIRST.shape[0], -1, self.WIDTH)
P = torch.bmm(X, self.FIRST)
G, U = P.chunk(2, dim=-1)
Y = torch.bmm(U * self.ACT(G), self.DOWN)
Y = Y.view(-1, self.WIDTH)
return Y
"""
_BLOCK = """
S, L = self.ROUTER(X)
I = X.repeat(S.shape[1], 1)
I = I * S.transpose(0, 1).reshape(-1, 1)
O = self.EXPERTS(I)
Y = self.SHARED(X)
Y.add_(O.reshape(S.shape[1], -1, O.shape[-1]).sum(dim=0))
return Y, L
"""
_SPARSE_BLOCK = """
S, L = self.ROUTER(X)
O = FUSED(self.ROUTER, self.EXPERTS, X, S)
Y = self.SHARED(X)
Y.add_(O)
return Y, L
"""
_UNKNOWN = "its router, its experts or its use of them isn't one that Arcweld knows"


def are_dense(experts: nn.Module) -> bool:
    return _whole_match(type(experts).forward, _EXPERTS) is not None


def plan_block(block: nn.Module) -> Patch | None:
    forward = host_class(block).forward
    if (names := _block_match(forward)) is None:
        if any(map(are_dense, block.children())):
            raise Skip(_UNKNOWN)
        return None
    router, experts = getattr(block, names["ROUTER"]), getattr(block, names["EXPERTS"])
    patch, parts = _rewrite(forward, type(router).forward, type(experts).forward)
    if cause := parts.obstacle(router, experts):
        raise Skip(cause)
    return patch


@functools.cache
def _whole_match(forward: Forward, pattern: str) -> Match | None:
    try:
        source = Source(forward)
    except Skip:
        return None
    matches = source.replace(pattern, "pass")
    return matches[0] if matches and [type(each) for each in source.tree.body] == [ast.Pass] else None


@functools.cache
def _block_match(forward: Forward) -> Match | None:
    try:
        return next(iter(Source(forward).find(_BLOCK)), None)
    except Skip:
        return None


@dataclass(frozen=True)
class _Parts:
    """The code that a block's router and experts must still run, and what that code calls their attributes."""

    router_forward: Forward
    experts_forward: Forward
    names: Match

    def obstacle(self, router: Any, experts: Any) -> str | None:
        if type(router).forward is not self.router_forward or type(experts).forward is not self.experts_forward:
            return _UNKNOWN
        if is_hooked(experts) or _may_change_scores(router):
            return "its router or its experts are hooked"
        if activation_kind(getattr(experts, self.names["ACT"])) is None:
            return "its experts' activation is hooked, or isn't one that Arcweld has"
        return None

    def run(self, router: Any, experts: Any, x: Tensor, scores: Tensor) -> Any:
        """The sum over the experts, for each token."""
        if not (cause := self.obstacle(router, experts)):
            first, down, activation = (getattr(experts, self.names[name]) for name in ("FIRST", "DOWN", "ACT"))
            if not (is_served(x) and is_served(scores) and is_served(first) and is_served(down)):
                cause = UNSERVED
            elif x.dtype == scores.dtype == first.dtype == down.dtype or torch.is_autocast_enabled(x.device.type):
                # Each slot is a token of its own, whose result has a weight of 1.
                chosen, ids = scores.unsqueeze(-1).topk(getattr(router, self.names["K"]), dim=1)
                kind: Any = activation_kind(activation)
                out = arcweld.moe_mlp(
                    x.unsqueeze(1) * chosen, ids, torch.ones_like(chosen), first.mT, down.mT, kind=kind
                )
                return out.squeeze(1) if out.shape[1] == 1 else out.sum(1)
        warn_of_fallback("experts", cause or "their weights' dtype isn't their input's")
        count = scores.shape[1]
        out = experts(x.repeat(count, 1) * scores.transpose(0, 1).reshape(-1, 1))
        return out.reshape(count, -1, out.shape[-1]).sum(dim=0)


def _may_change_scores(router: nn.Module) -> bool:
    """transformers' own hook only records the logits."""
    is_recorded = all(origin(hook) == "transformers.utils.output_capturing" for hook in router._forward_hooks.values())
    return not is_recorded or has_other_call(router) or not runs_class_forward(router)


@functools.cache
def _rewrite(forward: Forward, router_forward: Forward, experts_forward: Forward) -> tuple[Patch, _Parts]:
    router, experts = _whole_match(router_forward, _ROUTER), _whole_match(experts_forward, _EXPERTS)
    if router is None or experts is None:
        raise Skip(_UNKNOWN)
    parts, source = _Parts(router_forward, experts_forward, router | experts), Source(forward)
    source.replace(_BLOCK, _SPARSE_BLOCK, parts.run)
    return Patch("experts", source.build()), parts
