"""The head's mean loss from fp32 inputs, at each of PyTorch's precisions for their products."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

import arcweld
from arcweld.bench import Case, Variant
from arcweld.bench._suites import head
from arcweld.bench._suites.head.peers import PYTORCH, eager_loss


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Of fp32 products on a GPU: "ieee" or "tf32"."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def fp32_case(*shape: int, dtype: torch.dtype, device: torch.device) -> Case:
    return replace(head.loss_case(*shape, dtype=torch.float32, device=device), max_abs_error={})


linear_cross_entropy_fp32 = replace(
    head.linear_cross_entropy,
    name="linear_cross_entropy_fp32",
    shapes=[*((4096, 2048, vocab) for vocab in (32768, 50257, 131072, 151936)), (8192, 4096, 151936)],
    case=fp32_case,
    context=partial(matmul_precision, "ieee"),
    floor=Variant("PyTorch eager", eager_loss),
    floor_runs_backward=True,
    variants=[Variant("arcweld", arcweld.linear_cross_entropy), *PYTORCH],
)

linear_cross_entropy_tf32 = replace(
    linear_cross_entropy_fp32, name="linear_cross_entropy_tf32", context=partial(matmul_precision, "tf32")
)
