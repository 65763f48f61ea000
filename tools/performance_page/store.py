"""The result files: one for each suite, with a line for each run that still has a row in it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from arcweld.bench import _results
from arcweld.bench._results import CaseResult, Report

# It measures a suite's usual shapes again, beside ten times as many tokens, so its rows are kept apart.
SCALING = "scaling"
SUFFIX = ".jsonl"


class Key(NamedTuple):
    """Rows with the same key can be compared. A variant has one row for each key."""

    suite: str
    shape: tuple[int, ...]
    dtype: str
    is_warm: bool
    backend: str | None
    machine: str

    def __str__(self) -> str:
        return f"{self.suite} {','.join(map(str, self.shape))}, {self.dtype}, {self.machine}"


def key_of(run: Report, case: CaseResult) -> Key:
    hardware = run.hardware
    machine = f"{hardware.name}, {hardware.processors} threads" if hardware.device_type == "cpu" else hardware.name
    return Key(case.suite, tuple(case.shape), run.dtype, run.settings.warm_cache, hardware.backend, machine)


def add(run: Report, folder: Path, *, is_scaling: bool = False) -> list[str]:
    """Saves the run's rows in place of those that they supersede, and says what changed."""
    files: dict[str, list[CaseResult]] = {}
    for case in run.cases:
        files.setdefault(SCALING if is_scaling else case.suite, []).append(case)
    changes: list[str] = []
    for name, cases in files.items():
        path = folder / f"{name}{SUFFIX}"
        part = run.model_copy(update={"cases": cases, "complete": True, "left_out": []})
        stored = _results.load_runs(path) if path.exists() else []
        runs = _newest_rows([part, *_without_repeated_elsewhere(stored, part)])
        changes += _changes(stored, runs)
        _results.save_runs(runs, path)
    return changes


def _newest_rows(runs: Sequence[Report]) -> list[Report]:
    kept: list[Report] = []
    for run in sorted(runs, key=lambda run: run.started, reverse=True):
        kept += _without(run, _rows(kept).__contains__)
    return kept[::-1]


def _without_repeated_elsewhere(stored: Sequence[Report], new: Report) -> list[Report]:
    """A case on another GPU of the same back end goes only as a whole, so that no peer is left without Arcweld."""
    old_rows, new_rows = _rows(stored), _rows([new])
    elsewhere = {(key._replace(machine=""), variant) for key, variant in new_rows}
    still_needed = {
        key
        for (key, variant), started in old_rows.items()
        if key.backend == "cpu" or started > new.started or (key._replace(machine=""), variant) not in elsewhere
    }
    return [part for run in stored for part in _without(run, lambda row: row[0] not in still_needed)]


def _rows(runs: Sequence[Report]) -> dict[tuple[Key, str], str]:
    """When each was measured."""
    return {
        (key_of(run, case), row.variant): run.started
        for run in runs
        for case in run.cases
        for result in case.passes
        for row in result.rows
    }


def _without(run: Report, is_dropped: Callable[[tuple[Key, str]], bool]) -> list[Report]:
    """Empty if no row is left."""
    run = run.model_copy(deep=True)
    for case in run.cases:
        for result in case.passes:
            result.rows = [row for row in result.rows if not is_dropped((key_of(run, case), row.variant))]
    run.cases = [case for case in run.cases if any(result.rows for result in case.passes)]
    return [run] if run.cases else []


def _changes(stored: Sequence[Report], runs: Sequence[Report]) -> Iterator[str]:
    before, after = _rows(stored), _rows(runs)
    cases: dict[Key, dict[str, list[str]]] = {}
    for row in after | before:
        is_new, is_gone = row not in before, row not in after
        verb = "added" if is_new else "dropped" if is_gone else "kept" if before[row] == after[row] else "replaced"
        cases.setdefault(row[0], {}).setdefault(verb, []).append(row[1])
    for key, verbs in cases.items():
        if set(verbs) != {"kept"}:
            yield f"{key}: " + "; ".join(f"{verb} {', '.join(names)}" for verb, names in verbs.items())
