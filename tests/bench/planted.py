"""A simulated device and a small suite, to plant variants in. Nothing here reads a real clock."""

import dataclasses
import math

import torch

from arcweld.bench import Case, Suite, Work
from arcweld.bench._clock import Clock, Frequency
from arcweld.bench._measure import Runner
from arcweld.bench._results import Ceilings, Settings

CEILINGS = Ceilings(copy_bandwidth=1e9, read_bandwidth=2e9, fill_bandwidth=4e9, burst_flops=1e9, sustained_flops=1e9)


class FakeClock(Clock):
    """Time passes only when a variant spends it."""

    cache_bytes = 1 << 20

    def __init__(self):
        self.time_now = 0.0
        self.timing = False
        self.flushes = 0

    def now(self):
        return self.time_now

    def spend(self, seconds):
        self.time_now += seconds

    def time(self, action, cost):
        self.timing = True
        try:
            return super().time(action, cost)
        finally:
            self.timing = False

    def flush_cache(self):
        assert not self.timing
        self.flushes += 1

    def costing(self, seconds, function):
        def timed(*args, **kwargs):
            self.spend(seconds)
            return function(*args, **kwargs)

        return timed


class CappedClock(FakeClock):
    """A card that slows by up to 15% as it works hard, and recovers with the same time constant as it doesn't."""

    def __init__(self, memory_seconds):
        super().__init__()
        self.memory_seconds = memory_seconds
        self.heat = 0.0

    def spend(self, seconds, power=1.0):
        steps = math.ceil(seconds / 1e-3)
        for _ in range(steps):
            step = seconds / steps * (1 + 0.15 * self.heat)
            self.time_now += step
            self.heat += (power - self.heat) * -math.expm1(-step / self.memory_seconds)

    def frequency(self):
        return Frequency(round(1980 / (1 + 0.15 * self.heat)), self.heat > 0.5)


def square(x):
    return x * x


def make_case(size, *, dtype, device):
    x = torch.randn(size, dtype=dtype, device=device, requires_grad=True)
    # Enough FLOPs that the case gets no floor but the suite's.
    work = Work(read=x.nbytes, written=x.nbytes, flops=1000 * size)
    return Case(inputs={"x": x}, upstream=torch.randn_like(x), forward=work, forward_backward=work)


def forward_case(size, *, dtype, device):
    return dataclasses.replace(make_case(size, dtype=dtype, device=device), upstream=None, forward_backward=None)


def measure(clock, *variants, size=64, case=make_case, reference=square, dtype=torch.float32, **settings):
    """Each pass's rows, by variant."""
    own = {name: settings.pop(name) for name in settings.keys() & {"floor", "floor_runs_backward", "context"}}
    suite = Suite("planted", dims=["n"], shapes=[(size,)], case=case, reference=reference, variants=variants, **own)
    chosen = Settings(**{"budget_seconds": 0.02, "least_repetitions": 4, "turn_seconds": 0.004} | settings)
    result = Runner(clock, dtype, chosen, CEILINGS).run_case(suite, [size], variants, announce=lambda step: None)
    return [{row.variant: row for row in each.rows} for each in result.passes]
