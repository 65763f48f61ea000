"""The changes between two result files that are beyond noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from arcweld.bench._errors import UsageError
from arcweld.bench._hardware import summary
from arcweld.bench._printer import Section
from arcweld.bench._results import Estimate, Report, Row
from arcweld.bench._tables import duration, figure, mebibytes

_LEAST_MEMORY_CHANGE = 1 << 20


class _Key(NamedTuple):
    suite: str
    shape: tuple[int, ...]
    pass_name: str
    variant: str


class _Entry(NamedTuple):
    title: str
    floor: str | None
    row: Row


class Change(NamedTuple):
    quantity: str
    old: str
    new: str
    verdict: str
    worse: bool


@dataclass
class Comparison:
    sections: list[Section] = field(default_factory=list)
    regressions: int = 0


def _entries(report: Report) -> dict[_Key, _Entry]:
    return {
        _Key(case.suite, tuple(case.shape), result.name, row.variant): _Entry(
            f"{case.suite} {case.label}: {result.name}", result.floor, row
        )
        for case in report.cases
        for result in case.passes
        for row in result.rows
    }


def _growth(old: Estimate, new: Estimate, threshold: float) -> float | None:
    """The relative change, if it is beyond both the threshold and the two runs' noise."""
    factor = new.median / old.median
    return factor - 1 if max(factor, 1 / factor) - 1 > max(threshold, 2 * (old.spread + new.spread)) else None


def _changes(old_entry: _Entry, new_entry: _Entry | None, threshold: float) -> Iterator[Change]:
    if new_entry is None:
        yield Change("status", old_entry.row.status, "missing", "gone", worse=True)
        return
    old, new = old_entry.row, new_entry.row
    if old.status != new.status:
        verdict = "broke" if old.status == "ok" else "fixed" if new.status == "ok" else "still failing"
        yield Change("status", old.status, new.status, verdict, old.status == "ok")
    if old.timing and new.timing:
        old_ratio, new_ratio = old.timing.floor_ratio, new.timing.floor_ratio
        same_floor = bool(old_ratio and new_ratio) and old_entry.floor == new_entry.floor
        if growth := _growth(old.timing.seconds, new.timing.seconds, threshold):
            times = duration(old.timing.seconds.median), duration(new.timing.seconds.median)
            # The ratio decides where there is one: a slower machine slows the floor too.
            yield Change("time", *times, f"{growth:+.1%}", growth > 0 and not same_floor)
        if same_floor and old_ratio and new_ratio and (growth := _growth(old_ratio, new_ratio, threshold)):
            yield Change("× floor", figure(old_ratio.median), figure(new_ratio.median), f"{growth:+.1%}", growth > 0)
    if old.peak_bytes is not None and new.peak_bytes is not None:
        extra = new.peak_bytes - old.peak_bytes
        if abs(extra) > max(threshold * old.peak_bytes, _LEAST_MEMORY_CHANGE):
            sizes = mebibytes(old.peak_bytes), mebibytes(new.peak_bytes)
            yield Change("MiB", *sizes, f"{extra / 2**20:+.0f}", extra > 0)


def warnings(old: Report, new: Report) -> Iterator[str]:
    """What makes the two runs unlike, apart from the code."""
    conditions: dict[str, Sequence[object]] = {
        "hardware": [summary(report.hardware) for report in (old, new)],
        "back end": [report.hardware.backend for report in (old, new)],
        "cache": ["warm" if report.settings.warm_cache else "cold" for report in (old, new)],
        "length of a turn": [duration(report.settings.turn_seconds) for report in (old, new)],
        "--max-autotune flag": [report.settings.max_autotune for report in (old, new)],
    }
    for name, (before, after) in conditions.items():
        if before != after:
            yield f"the {name} differs: {before} before, {after} now"
    for name, report in (("old", old), ("new", new)):
        if not report.complete:
            yield f"the {name} run was interrupted"


def compare(old: Report, new: Report, threshold: float) -> Comparison:
    if old.dtype != new.dtype:
        raise UsageError(f"nothing to compare: the old run is in {old.dtype} and the new one in {new.dtype}")
    before, after = _entries(old), _entries(new)
    if {(key.suite, key.shape) for key in before}.isdisjoint((key.suite, key.shape) for key in after):
        raise UsageError("nothing to compare: the files share no suite and shape")
    common = [key for key in after if key in before]
    # A variant under test that is no longer measured could have any fault.
    gone = [key for key in before if key not in after and not before[key].row.peer]

    comparison = Comparison()
    tables: dict[str, list[list[str]]] = {}
    unchanged = 0
    for key in [*common, *gone]:
        changes = list(_changes(before[key], after.get(key), threshold))
        latest = after.get(key, before[key])
        unchanged += not changes
        for change in changes:
            regression = change.worse and not (before[key].row.peer and latest.row.peer)
            comparison.regressions += regression
            verdict = f"{change.verdict} REGRESSION" if regression else change.verdict
            cells = [key.variant, change.quantity, change.old, change.new, verdict]
            tables.setdefault(latest.title, []).append(cells)
    columns = ["variant", "quantity", "old", "new", "change"]
    comparison.sections = [Section(title, columns, rows, text_columns=2) for title, rows in tables.items()]

    notes = [
        f"{name} went from {old.versions[name]} to {version}"
        for name, version in new.versions.items()
        if old.versions.get(name, version) != version
    ]
    for side, own, other in (("old", before, after), ("new", after, before)):
        alone: dict[str, list[str]] = {}
        for key in (key for key in own if key not in other and key not in gone):
            alone.setdefault(own[key].title, []).append(key.variant)
        notes += [f"Only in the {side} file: {title}: {', '.join(names)}" for title, names in alone.items()]
    title = f"Rows within noise: {unchanged} of {len(common)}. Regressions: {comparison.regressions}."
    comparison.sections.append(Section(title, notes=notes))
    return comparison
