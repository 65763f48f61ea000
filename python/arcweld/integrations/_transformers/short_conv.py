"""The convolution of a gated delta net, over a prompt or a training batch. transformers has the channels first."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.guards import UNSERVED, Skip, agree, is_served, probing, warn_of_fallback
from arcweld.integrations._transformers.host_function import HostFunction
from arcweld.integrations._transformers.source import Forward, Source

_CONV = "causal_conv1d_fn"
# Newer releases call that through this, which also keeps the cache.
_HELPER = "causal_conv1d_forward"
_PART = "the delta net's convolution"


@dataclass(frozen=True)
class Convolution:
    conv: HostFunction
    helper: HostFunction | None

    @staticmethod
    def called_by(forward: Forward, names: tuple[str, ...]) -> "Convolution":
        """`names` are the globals that it reads."""
        helper = HostFunction.called_by(forward, _HELPER) if _HELPER in names else None
        return Convolution(HostFunction.called_by(forward if helper is None else helper.plain, _CONV), helper)

    def rewrite(self, source: Source) -> None:
        conv, helper = self.conv, self.helper
        if not _agrees(conv.plain):
            raise Skip("its convolution isn't the one that Arcweld has")

        def convolve(layer: nn.Module | None, function: Any, length: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if conv.is_intact(function, _PART) and (layer is None or not conv.has_kernel(layer, x)):
                if (cause := _obstacle(x, *args, **kwargs)) is None:
                    return _convolve(length, x, *args, **kwargs)
                warn_of_fallback(_PART, cause)
            return function(x, *args, **kwargs)

        if helper is None:
            return _redirect(source, "self", convolve)
        inner = Source(helper.plain)
        _redirect(inner, "None", convolve)
        rewritten = inner.build()

        def help_with(layer: nn.Module, function: Any, module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if helper.is_intact(function, _PART) and not helper.has_kernel(layer, x) and not conv.has_kernel(layer, x):
                function = rewritten
            return function(module, x, *args, **kwargs)

        if not source.replace(f"{_HELPER}(...)", f"FUSED(self, {_HELPER}, ...)", help_with):
            raise Skip(f"it doesn't call {_HELPER}")
        return None


def _redirect(source: Source, layer: str, fused: object) -> None:
    """With a cache, the input starts with earlier tokens, which the host drops. That shows the call's own length."""
    lengths = {match["N"] for match in source.find("X[:, :, -N:]")}
    if len(lengths) != 1 or not source.replace(f"{_CONV}(...)", f"FUSED({layer}, {_CONV}, {min(lengths)}, ...)", fused):
        raise Skip("its convolution isn't called as Arcweld expects")


def _obstacle(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> str | None:
    if not (is_served(x) and is_served(weight) and (bias is None or is_served(bias))):
        return UNSERVED
    if activation not in ("silu", "swish", None) or dilation != 1 or not 2 <= weight.shape[-1] <= 4:
        return "its activation, dilation or width isn't one that Arcweld has"
    return packing_obstacle(x, kwargs.get("cu_seq_lens_q"), kwargs)


def packing_obstacle(x: Tensor, cu_seqlens: Tensor | None, kwargs: dict[str, Any]) -> str | None:
    if cu_seqlens is None:
        return None if kwargs.get("seq_idx") is None else "a packed batch has seq_idx, but no cu_seq_lens_q"
    return None if len(x) == 1 else "a packed batch has several rows"


def _convolve(
    length: int, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    if (bounds := kwargs.get("cu_seq_lens_q")) is not None:
        bounds = bounds.to(x.device)
        if x.shape[-1] > length:  # The earlier tokens are the first sequence's.
            bounds = torch.cat([bounds[:1], bounds[1:] + (x.shape[-1] - length)])
    # It is a view of a projection's result, unless a cache has joined it to those tokens.
    tokens = x.mT if x.stride(1) == 1 else x.mT.contiguous()
    return arcweld.causal_conv1d(
        tokens, weight, bias, activation=None if activation is None else "silu", cu_seqlens=bounds
    ).out.mT


def _agrees(conv: Forward) -> bool:
    with probing() as generator:
        random = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
        inputs = random(2, 5, 7), random(5, 3), random(5)
        return all(agree(_convolve(7, *inputs, kind), conv(*inputs, activation=kind)) for kind in ("silu", None))
