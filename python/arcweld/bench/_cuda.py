"""Timing on a CUDA device."""

import os
import time
from collections import deque

import pynvml
import torch

from arcweld.bench._clock import Action, Clock, Cost, Frequency, KernelTime, Reading

# Below this, the gaps between separately launched kernels would show in the time.
_GRAPH_BELOW_SECONDS = 0.5e-3
_LONGEST_PROBE_SECONDS = 0.05
_SPIN_CYCLES_PER_SECOND = 2e9
_DETACH_SECONDS = 0.05


def _spin(seconds: float) -> None:
    """Keep the stream busy for about this long, and touch no memory."""
    torch.cuda._sleep(int(seconds * _SPIN_CYCLES_PER_SECOND))


def _record() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class CudaClock(Clock):
    """Times the current stream of `device`, which it makes the current device."""

    method = "events"

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.cache_bytes = properties.L2_cache_size
        self.spare_bytes = properties.total_memory // 32
        self._capture_stream = torch.cuda.Stream()
        self._queued: deque[tuple[torch.cuda.Event, float]] = deque()
        self.driver: str | None = None
        self.top_megahertz: int | None = None
        try:
            pynvml.nvmlInit()
            self._nvml = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
            self.driver = pynvml.nvmlSystemGetDriverVersion()
            self.top_megahertz = pynvml.nvmlDeviceGetMaxClockInfo(self._nvml, pynvml.NVML_CLOCK_SM)
            self.frequency()
        except pynvml.NVMLError:  # MIG slices and some containers hide the clocks.
            self._nvml = None

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def estimate(self, action: Action, reset: Action) -> Cost:
        """Launch behind a spinning kernel. If the spin is over when the launch returns, the host waited for it."""
        wall_seconds = super().estimate(action, reset).seconds
        for _ in range(2):  # Once could be a hiccup of the host.
            reset()
            _spin(min(3 * wall_seconds + 5e-3, _LONGEST_PROBE_SECONDS))
            start, launch_start = _record(), self.now()
            action()
            launch_seconds, waited, end = self.now() - launch_start, start.query(), _record()
            self.synchronize()
            if not waited:
                return Cost(start.elapsed_time(end) / 1e3, launch_seconds)
        return Cost(wall_seconds, synchronizes=True)

    def time(self, action: Action, cost: Cost) -> Reading:
        """Queue the whole region before the device gets to its start, so that it never waits for the host inside."""
        while self._queued and self._queued[0][0].query():
            self._queued.popleft()
        head_start = 2 * cost.launch_seconds + 200e-6
        if sum(seconds for _, seconds in self._queued) < head_start:
            _spin(head_start)
        start = _record()
        action()
        end = _record()
        self._queued.append((start, cost.seconds))

        def seconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return Reading(seconds, start.synchronize)

    def should_capture(self, cost: Cost) -> bool:
        return cost.seconds < _GRAPH_BELOW_SECONDS and not cost.synchronizes

    def capture(self, action: Action, warm_up: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        # The outer context also puts the stream back after a failed capture, which torch.cuda.graph doesn't.
        with torch.cuda.stream(self._capture_stream):
            warm_up()  # Libraries set up a workspace for each stream at first use.
            with torch.cuda.graph(graph, stream=self._capture_stream):
                action()
        return graph.replay

    def frequency(self) -> Frequency | None:
        if self._nvml is None:
            return None
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._nvml)
        megahertz = pynvml.nvmlDeviceGetClockInfo(self._nvml, pynvml.NVML_CLOCK_SM)
        return Frequency(megahertz, bool(reasons & pynvml.nvmlClocksEventReasonSwPowerCap))

    def kernel_times(self, action: Action) -> list[KernelTime]:
        # CUPTI would otherwise stay attached, and make every later launch about a third slower.
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            action()
        # It detaches on another thread, at the next CUDA call after that has started.
        time.sleep(_DETACH_SECONDS)
        self.synchronize()
        assert profile.kineto_results is not None
        return [
            KernelTime(event.name(), event.start_ns(), event.end_ns())
            for event in profile.kineto_results.events()
            if event.device_type().name == "CUDA" and not event.is_user_annotation()
        ]

    def peak_bytes(self, action: Action) -> int:
        # Requested bytes, since the size of a reused block depends on what ran before.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        action()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
