"""A batch's rows as the packed sequences of one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld.bench import Variant


def our_variants(op: Callable[..., arcweld.Scan], *by_token: str) -> list[Variant]:
    """`by_token` names the inputs that are `[B, T, ...]`."""

    def bounds(**inputs: Tensor) -> dict[str, Tensor]:
        x = inputs[by_token[0]]
        return {"cu_seqlens": torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]}

    def packed(**inputs: Any) -> Tensor:
        out = op(**inputs | {name: inputs[name].flatten(0, 1).unsqueeze(0) for name in by_token}).out
        return out.view(*inputs[by_token[0]].shape[:2], *out.shape[2:])

    return [Variant("arcweld", lambda **inputs: op(**inputs).out), Variant("arcweld-packed", packed, prepare=bounds)]
