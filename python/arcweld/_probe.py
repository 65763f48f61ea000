"""The trivial CUDA kernel behind the benchmark's floors."""

from torch import Tensor

from arcweld._native import native


def move_bytes(source: Tensor, destination: Tensor, *, dependent_launch: bool = False) -> None:
    """One launch that reads all of `source` and fills all of `destination`. Both are uint8, and may be empty."""
    native.move_bytes(source, destination, dependent_launch)
