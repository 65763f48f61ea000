import collections
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arcweld.bench import Variant
from arcweld.bench._schedule import interleave
from bench.planted import CappedClock, FakeClock, forward_case, measure, square

G = 3e-3


def run(clock, *variants, floor, **options):
    options = {"budget_seconds": 1.0, "turn_seconds": 0.025} | options
    return measure(clock, *variants, floor=floor, case=forward_case, **options)[0]


@pytest.mark.parametrize("memory_seconds", [0.01, 0.1, 1.0])
@pytest.mark.parametrize("order", [1, -1])
def test_power_cap_favours_nobody(memory_seconds, order):
    clock = CappedClock(memory_seconds)

    def low_power(x):
        clock.spend(20 * G, power=0)
        return square(x)

    variants = [
        Variant("twin", clock.costing(G, square)),
        Variant("low power", low_power),
        Variant("four", clock.costing(4 * G, square)),
    ]
    rows = run(clock, *variants[::order], floor=Variant("G", clock.costing(G, square)))
    assert rows["twin"].timing.floor_ratio.median == pytest.approx(1, rel=0.005)
    assert rows["four"].timing.floor_ratio.median == pytest.approx(4, rel=0.005)
    assert rows["twin"].timing.power_capped
    assert rows["twin"].timing.megahertz < 1980


@pytest.mark.parametrize("phase", [0.0, 0.1, 0.25, 0.4, 0.55, 0.7])
def test_time_does_not_follow_the_swings_of_a_capped_clock(phase):
    clock = CappedClock(0.01)

    def swinging(x):
        clock.spend(G * (1.05 if (clock.time_now + phase) % 1 < 0.5 else 0.95))
        return square(x)

    row = run(clock, Variant("v", swinging), floor=Variant("G", swinging), budget_seconds=1.5)["v"]
    assert row.timing.seconds.median == pytest.approx(1.15 * G, rel=0.015)


def test_floor_runs_back_to_back_on_both_sides_for_as_long_as_its_contender():
    clock, log = FakeClock(), []

    def logged(name, seconds):
        return Variant(name, clock.costing(seconds, lambda x: log.append(name) or square(x)))

    run(clock, logged("slow", 12 * 5e-3), floor=logged("floor", 5e-3), least_repetitions=2, budget_seconds=0.01)
    runs = [(name, len(list(calls))) for name, calls in itertools.groupby(log)]
    lead_in = 20
    assert runs[-3:] == [("floor", lead_in + 12), ("slow", 2), ("floor", 12)]


@pytest.mark.parametrize(("budget", "least", "turns"), [(0.001, 7, 8), (2.0, 2, 20)])
def test_budget_and_least_repetitions(budget, least, turns):
    clock = FakeClock()
    variant, floor = (Variant(name, clock.costing(5e-3, square)) for name in "vf")
    rows = run(clock, variant, floor=floor, budget_seconds=budget, least_repetitions=least)
    assert rows["v"].timing.seconds.samples == turns


def test_median_ignores_one_stall():
    clock, calls = FakeClock(), itertools.count()

    def stalls_once(x):
        clock.spend(1.0 if next(calls) == 26 else 5e-3)
        return square(x)

    timing = run(clock, Variant("v", stalls_once), floor=None)["v"].timing
    assert timing.seconds.median == pytest.approx(5e-3)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.text(max_size=2), st.integers(1, 12), min_size=1, max_size=6))
def test_variants_advance_together(counts):
    order = interleave(counts)
    assert collections.Counter(order) == counts
    done = dict.fromkeys(counts, 0)
    for name in order:
        assert all(done[name] / counts[name] <= (done[other] + 1) / counts[other] for other in counts)
        done[name] += 1
