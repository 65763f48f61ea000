"""A batch's rows as the packed sequences of one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld.bench import Variant


def packed(name: str, forward: Callable[..., Tensor], *by_token: str, **options: Any) -> Variant:
    """`forward` takes `cu_seqlens`. `by_token` names the inputs that are `[B, T, ...]`."""

    def bounds(**inputs: Tensor) -> dict[str, Tensor]:
        x = inputs[by_token[0]]
        return {"cu_seqlens": torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]}

    def run(**inputs: Any) -> Tensor:
        out = forward(**inputs | {each: inputs[each].flatten(0, 1).unsqueeze(0) for each in by_token})
        return out.view(*inputs[by_token[0]].shape[:2], *out.shape[2:])

    return Variant(name, run, prepare=bounds, **options)


def our_variants(op: Callable[..., arcweld.Scan], *by_token: str) -> list[Variant]:
    def forward(**inputs: Any) -> Tensor:
        return op(**inputs).out

    return [Variant("arcweld", forward), packed("arcweld-packed", forward, *by_token)]
