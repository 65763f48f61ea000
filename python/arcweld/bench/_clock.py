"""How work is timed on a device: the interface, and the CPU's wall clock."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

Action = Callable[[], object]

# Caches don't evict in strict order of age, so pushing data out takes several times their size.
EVICTION_FACTOR = 4


@dataclass(frozen=True)
class Cost:
    """A rough measurement of an action, for planning."""

    seconds: float
    launch_seconds: float = 0.0
    synchronizes: bool = False


@dataclass(frozen=True)
class Reading:
    """A timed region, which the device may not have reached yet."""

    seconds: Callable[[], float]
    wait_for_start: Action = lambda: None


class Frequency(NamedTuple):
    megahertz: int
    power_capped: bool


class KernelTime(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


class Clock:
    """Times the CPU by wall clock. `CudaClock` overrides what is different on an asynchronous device."""

    method = "wall clock"
    device = torch.device("cpu")
    # As much last-level cache as one group of cores can reach on most processors.
    cache_bytes = 32 << 20
    # What one variant's rotating input sets may take.
    spare_bytes = 256 << 20

    def now(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        """Wait for the device. The CPU has always finished."""

    def wall_seconds(self, action: Action) -> float:
        self.synchronize()
        start = self.now()
        action()
        self.synchronize()
        return self.now() - start

    def estimate(self, action: Action, reset: Action) -> Cost:
        reset()
        return Cost(self.wall_seconds(action))

    def time(self, action: Action, cost: Cost) -> Reading:
        seconds = self.wall_seconds(action)
        return Reading(lambda: seconds)

    def should_capture(self, cost: Cost) -> bool:
        return False

    def capture(self, action: Action, warm_up: Action) -> Action:
        """An action that does the same device work with no host work."""
        return action

    def frequency(self) -> Frequency | None:
        return None

    def kernel_times(self, action: Action) -> list[KernelTime]:
        """The kernels and copies that `action` runs on the device. A CPU has none, and doesn't run it."""
        return []

    @cached_property
    def _flush_buffer(self) -> Tensor:
        return torch.ones(EVICTION_FACTOR * self.cache_bytes // 4, dtype=torch.float32, device=self.device)

    def flush_cache(self) -> None:
        # By reading: a write would leave dirty lines for the timed kernel to write back.
        self._flush_buffer.sum()

    def peak_bytes(self, action: Action) -> int:
        """The most that `action` holds at once from PyTorch's allocator."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log that it finds no GPU.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            action()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
