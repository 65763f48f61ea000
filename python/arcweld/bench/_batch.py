"""The unit of timing: calls of one variant in a row, each on inputs of its own, with the resets done beforehand."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from arcweld.bench._call import Call, InputSet
from arcweld.bench._clock import EVICTION_FACTOR, Action, Clock, Cost, Reading
from arcweld.bench._suite import Variant, Work

# Long enough that the few microseconds it takes to start and stop the clock don't show.
_BATCH_SECONDS = 4e-3
_LONGEST_ROTATION_SECONDS = 25e-3
_MOST_CALLS = 1000
_REPLAY_LAUNCH_SECONDS = 250e-6  # Generous, even for the largest graph.


class InputPool:
    """Copies of one input set. The variants that only read their inputs share them."""

    def __init__(self, original: InputSet, work: Work) -> None:
        self.original = original
        self.work = work
        self._copies: list[InputSet] = []

    def take(self, count: int, *, private: bool) -> list[InputSet]:
        if private:
            return [self.original.copy() for _ in range(count)]
        self._copies += [self.original.copy() for _ in range(count - len(self._copies))]
        return self._copies[:count]


class _Resetter:
    """Runs a call once to find out which inputs it overwrites, and from then on can restore them."""

    def __init__(self, trial: Call) -> None:
        storages = trial.input_storages()
        before = [storage.clone() for storage in storages]
        trial.run_reset_hook()
        trial()
        # By value, since kernels outside PyTorch don't bump a tensor's version.
        self.pristine = {index: old for index, old in enumerate(before) if not torch.equal(old, storages[index])}

    def bind(self, calls: Sequence[Call], *, drop_results: bool = True) -> Action:
        targets = [storages[index] for storages in map(Call.input_storages, calls) for index in self.pristine]
        sources = list(self.pristine.values()) * len(calls)

        def reset() -> None:
            if targets:
                torch._foreach_copy_(targets, sources)
            for call in calls:
                if drop_results:
                    call.drop_results()
                call.run_reset_hook()

        return reset


def _plan_cold(cost: Cost, touched_bytes: int, most_calls: int, cache_bytes: int) -> tuple[int, bool]:
    """How many calls make a batch, and whether they touch too little to evict each other's data."""
    calls = min(math.ceil(_BATCH_SECONDS / cost.seconds), most_calls)
    rotation = math.ceil(EVICTION_FACTOR * cache_bytes / max(touched_bytes, 1))
    # Rotation is better than a flush, which draws little power and lets the clock rise.
    if rotation <= max(calls, min(most_calls, _LONGEST_ROTATION_SECONDS / cost.seconds)):
        return max(calls, rotation), False
    return calls, True


class Batch:
    """Building one compiles the variant, measures its memory and, if it is short, captures it in a graph."""

    def __init__(self, variant: Variant, pool: InputPool, clock: Clock, *, warm: bool) -> None:
        self._clock = clock
        trial = Call(variant, pool.original.copy())
        resetter = _Resetter(trial)
        reset_trial = resetter.bind([trial])
        reset_trial()
        self.peak_bytes = clock.peak_bytes(trial)
        cost = clock.estimate(trial, reset_trial)
        self.synchronizes = cost.synchronizes

        held_bytes = max(trial.held_bytes(), 1)
        most_calls = max(min(clock.spare_bytes // held_bytes, _MOST_CALLS), 1)
        stateful = bool(resetter.pristine or variant.reset)
        if warm:
            if stateful:  # Each call needs inputs of its own, and all of them should stay in the cache.
                most_calls = max(min(most_calls, clock.cache_bytes // 2 // held_bytes), 1)
            self.calls, self.flushes = min(math.ceil(_BATCH_SECONDS / cost.seconds), most_calls), False
        else:
            touched_bytes = min(held_bytes, pool.work.read + pool.work.written)
            self.calls, self.flushes = _plan_cold(cost, touched_bytes, most_calls, clock.cache_bytes)

        set_count = 1 if warm and not stateful else self.calls
        sets = pool.take(set_count, private=stateful or variant.prepare is not None)
        calls = [Call(variant, inputs) for inputs in sets]
        self._last_call = calls[-1]
        sequence = calls * (self.calls // set_count)

        def run() -> None:
            for call in sequence:
                call()

        captured = clock.should_capture(cost)
        self.method = "graph" if captured else clock.method
        # A replay writes the very tensors that the capture returned, so those are kept.
        self._reset_calls = resetter.bind(calls, drop_results=not captured)
        self._run: Action = run
        if captured:
            reset_trial()
            self._run = clock.capture(run, warm_up=trial)
        launch_seconds = _REPLAY_LAUNCH_SECONDS if captured else cost.launch_seconds * self.calls
        self._cost = Cost(cost.seconds * self.calls, launch_seconds)
        self._has_costly_reset = stateful or self.flushes
        self.period = self._cost.seconds

    def calibrate(self) -> None:
        """Warm up, and set `period`: how long a repetition takes with its reset."""
        self.repeat()
        readings: list[Reading] = []
        launch_seconds = self._cost.launch_seconds
        wall_seconds = self._clock.wall_seconds(lambda: readings.append(self.repeat()))
        self._cost = Cost(readings[0].seconds(), launch_seconds)
        # From an idle device the wall time includes a head start for the launch, which a busy one doesn't need.
        self.period = wall_seconds if self._has_costly_reset else self._cost.seconds

    def repeat(self) -> Reading:
        self._reset()
        return self._clock.time(self._run, self._cost)

    def results(self, output_names: Sequence[str]) -> Mapping[str, Tensor]:
        """What the last timed call gave."""
        return self._last_call.results(output_names)

    def _reset(self) -> None:
        self._reset_calls()
        if self.flushes:
            self._clock.flush_cache()
