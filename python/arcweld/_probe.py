"""The trivial CUDA kernel behind the benchmark's floors."""

from torch import Tensor

from arcweld._library import call_native


def move_bytes(source: Tensor, destination: Tensor, *, dependent_launch: bool = False) -> None:
    """One launch that reads all of `source` and fills all of `destination`. Both are uint8, and may be empty."""
    call_native("move_bytes", {"source": source, "destination": destination, "dependent_launch": dependent_launch})
