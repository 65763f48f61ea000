"""A norm that no probe can identify whole keeps its own code, and only the normalisation in it is replaced."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.guards import UNSERVED, is_served, origin, warn_of_fallback
from arcweld.integrations._transformers.source import Forward, Source
from arcweld.integrations._transformers.swap import Patch


def _obstacle(function: Any, x: Tensor, shape: Any, *parameters: Tensor | None) -> str | None:
    if function is not nn.functional.layer_norm or origin(function) != nn.functional.__name__:
        return "something has replaced PyTorch's layer_norm"
    if not all(is_served(each) for each in (x, *parameters) if each is not None):
        return UNSERVED
    return None if tuple(shape) == x.shape[-1:] else "it normalises over more than the last dimension"


def _layer_norm(
    function: Any, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    x, shape = input, normalized_shape
    if cause := _obstacle(function, x, shape, weight, bias):
        warn_of_fallback("a norm", cause)
        return function(x, shape, weight, bias, eps)
    is_widened = x.is_cuda and torch.is_autocast_enabled("cuda")
    return arcweld.layer_norm(x, weight, bias, eps, out_dtype=torch.float32 if is_widened else None)


def _layer_norm_in_float32(function: Any, x: Tensor, shape: Any, eps: float, dtype: torch.dtype) -> Any:
    if dtype == x.dtype and _obstacle(function, x, shape) is None:
        return arcweld.layer_norm(x, eps=eps)
    return _layer_norm(function, x.float(), shape, eps=eps).to(dtype)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    if is_served(x):
        return arcweld.rms_norm(x, eps=eps)
    warn_of_fallback("a norm", UNSERVED)
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@functools.cache
def rewrite_norm(forward: Forward, is_gated: bool) -> Patch | None:
    source = Source(forward)
    if is_gated:
        pattern = "V = X.pow(2).mean(-1, keepdim=True); X = X * torch.rsqrt(V + EPS)"
        matches = source.replace(pattern, "X = FUSED(X, EPS)", _rms_norm)
        is_replaced = bool(matches) and not any(source.find(match["V"]) for match in matches)
    else:
        pattern = "F.layer_norm(X.to(dtype=torch.float32), SHAPE, None, None, eps=EPS).to(DTYPE)"
        matches = source.replace(pattern, "FUSED(F.layer_norm, X, SHAPE, EPS, DTYPE)", _layer_norm_in_float32)
        matches += source.replace("F.layer_norm(...)", "FUSED(F.layer_norm, ...)", _layer_norm)
        is_replaced = bool(matches) and all(match["F"] == "F" or match["F"].endswith("functional") for match in matches)
    return Patch("norm", source.build()) if is_replaced else None
