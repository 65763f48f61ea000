"""The order and length of timed work, arranged so that a card's power cap favours nobody.

A variant is timed in bouts, which the device runs without a break:

    lead-in (floor, untimed) | floor | variant | variant | floor

The lead-in takes the card back to its cap, whatever ran before. All four turns last equally long. Each side follows
itself once and the other once, and both are centred on the same moment, so a steady drift cancels in their ratio.
"""

import gc
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from arcweld.bench._batch import Batch
from arcweld.bench._clock import Clock, Frequency, Reading

_LEAD_IN_TURNS = 4
_WARM_UP_TURNS = 20
_PARTS_AT_THE_CAP = 3


@dataclass
class Samples:
    """Seconds a call, one for each turn; and for each bout, the ratio to the floor and the device's clock."""

    seconds: list[float] = field(default_factory=list)
    floor_seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    frequencies: list[Frequency] = field(default_factory=list)

    @property
    def power_capped(self) -> bool:
        return any(each.power_capped for each in self.frequencies)

    def steady(self, seconds: Sequence[float]) -> list[float]:
        """The times to take a median of: at the power cap, the mean of each third of the turns.

        There the clock swings by several percent about once a second, and a median of turns lands on either side.
        """
        if not self.power_capped or len(seconds) < _PARTS_AT_THE_CAP:
            return list(seconds)
        return [float(part.mean()) for part in np.array_split(np.array(seconds), _PARTS_AT_THE_CAP)]


@contextmanager
def _no_collection() -> Iterator[None]:
    """A garbage collection can stall the host for longer than the work that it has queued."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _repetitions(batch: Batch, seconds: float) -> int:
    return max(round(seconds / batch.period), 1)


def _run_for(batch: Batch, seconds: float) -> list[Reading]:
    return [batch.repeat() for _ in range(_repetitions(batch, seconds))]


def _seconds_per_call(batch: Batch, turn: Sequence[Reading]) -> float:
    return statistics.fmean(reading.seconds() for reading in turn) / batch.calls


def warm_up(floor: Batch, turn_seconds: float) -> None:
    """Bring the card back from the pause of compilation, and take the floor's pace there."""
    floor.calibrate()
    _run_for(floor, _WARM_UP_TURNS * turn_seconds)
    floor.calibrate()


class Contest:
    """The bouts of one calibrated variant against the floor. Without a floor, a bout is a lead-in and two turns."""

    def __init__(self, batch: Batch, floor: Batch | None, clock: Clock, turn_seconds: float) -> None:
        self.batch = batch
        self.samples = Samples()
        self._floor = floor
        self._clock = clock
        self._lead_in_seconds = _LEAD_IN_TURNS * turn_seconds
        self._turn_seconds = _repetitions(batch, turn_seconds) * batch.period

    def bout_count(self, budget_seconds: float, least_repetitions: int) -> int:
        bout_seconds = self._lead_in_seconds + (4 if self._floor else 2) * self._turn_seconds
        return max(round(budget_seconds / bout_seconds), (least_repetitions + 1) // 2)

    def run_bout(self) -> None:
        floor, batch, samples = self._floor, self.batch, self.samples
        with _no_collection():
            _run_for(floor or batch, self._lead_in_seconds)
            before = _run_for(floor, self._turn_seconds) if floor else []
            turns = [_run_for(batch, self._turn_seconds) for _ in range(2)]
            after = _run_for(floor, self._turn_seconds) if floor else []
        turns[1][0].wait_for_start()
        if frequency := self._clock.frequency():
            samples.frequencies.append(frequency)
        seconds = [_seconds_per_call(batch, turn) for turn in turns]
        samples.seconds += seconds
        if floor:
            floor_seconds = [_seconds_per_call(floor, turn) for turn in (before, after)]
            samples.floor_seconds += floor_seconds
            samples.ratios.append(sum(seconds) / sum(floor_seconds))


def interleave(bout_counts: dict[str, int]) -> list[str]:
    """Each name as often as its count, spread over the whole sequence, with no fixed neighbour."""
    jitter = random.Random(0)
    moments = [((bout + jitter.random()) / count, name) for name, count in bout_counts.items() for bout in range(count)]
    return [name for _, name in sorted(moments)]
