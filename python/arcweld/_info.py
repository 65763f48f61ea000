"""What this build holds, and what it would run on a device."""

from dataclasses import dataclass
from typing import Literal, cast

import torch

from arcweld._modes import is_portable_forced
from arcweld._native import native

_Backend = Literal["cpu", "portable", "hopper"]


@dataclass(frozen=True)
class BuildInfo:
    version: str
    compiler: str
    cuda_version: str
    """Empty in a build without CUDA."""
    cuda_architectures: str
    """Such as "sm_90a compute_80", where `compute_` is PTX."""
    cpu_vectors: str
    """The instruction set that the CPU back end chose on this machine."""


def build_info() -> BuildInfo:
    """Describes the compiled library."""
    return BuildInfo(*map(str, native.build_info()))


def backend(device: torch.device | str) -> _Backend | None:
    """The fastest back end for `device`, or None if this build can't run there.

    An op still hands to the portable kernels what its Hopper kernel doesn't take.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return cast(_Backend | None, native.cuda_backend(index, is_portable_forced()))
