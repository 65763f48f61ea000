"""A batch's rows as the packed sequences of one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld.bench import Variant


@functools.cache
def _bounds(rows: int, length: int, device: torch.device) -> Tensor:
    """One for all copies of the inputs: a peer remembers its plans for only a few."""
    return torch.arange(rows + 1, dtype=torch.int32, device=device) * length


def packed(name: str, forward: Callable[..., Tensor], *by_token: str, **options: Any) -> Variant:
    """`forward` takes `cu_seqlens`. `by_token` names the inputs that are `[B, T, ...]`."""

    def run(**inputs: Any) -> Tensor:
        x = inputs[by_token[0]]
        rows = {each: inputs[each].flatten(0, 1).unsqueeze(0) for each in by_token}
        out = forward(**inputs | rows, cu_seqlens=_bounds(*x.shape[:2], x.device))
        return out.view(*x.shape[:2], *out.shape[2:])

    return Variant(name, run, **options)


def our_variants(op: Callable[..., arcweld.Scan], *by_token: str) -> list[Variant]:
    def forward(**inputs: Any) -> Tensor:
        return op(**inputs).out

    return [Variant("arcweld", forward), packed("arcweld-packed", forward, *by_token)]
