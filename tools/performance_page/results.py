"""Which rows of the result files are current."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from arcweld.bench import _results
from arcweld.bench._results import CaseResult, PassResult, Report, Row
from arcweld.bench._suite import REFERENCE


@dataclass(frozen=True, eq=False)
class Run:
    file: str
    report: Report


@dataclass(frozen=True)
class Measurement:
    """A row, with the pass and the run whose work and ceilings it is held against."""

    run: Run
    result: PassResult
    row: Row


@dataclass(frozen=True)
class Case:
    """`run` measured Arcweld's variants. `variants` has the peers too, each with a measurement for every pass."""

    run: Run
    source: CaseResult
    variants: dict[str, list[Measurement]]

    @property
    def suite(self) -> str:
        return self.source.suite

    @property
    def ours(self) -> list[str]:
        return [name for name, passes in self.variants.items() if not passes[0].row.peer]

    @property
    def runs(self) -> set[Run]:
        return {passes[0].run for passes in self.variants.values()}


def load_runs(paths: Iterable[Path]) -> list[Run]:
    """The newest first."""
    runs = [Run(path.name, _results.load(path)) for path in sorted(paths)]
    return sorted(runs, key=lambda run: run.report.started, reverse=True)


def current_cases(runs: Sequence[Run]) -> list[Case]:
    """Once a newer run repeats any case of a suite, a run's figures for Arcweld in all of that suite are outdated."""
    cases: list[Case] = []
    measured: set[tuple[object, ...]] = set()
    for run in runs:
        own = [case for case in run.report.cases if any(not row.peer for row in case.passes[0].rows)]
        outdated = {case.suite for case in own if _identity(run, case) in measured}
        measured |= {_identity(run, case) for case in own}
        cases += [_with_peers(run, case, runs) for case in own if case.suite not in outdated]
    return cases


def _identity(run: Run, case: CaseResult) -> tuple[object, ...]:
    report, hardware = run.report, run.report.hardware
    machine = hardware.processors if hardware.device_type == "cpu" else hardware.name
    return hardware.backend, machine, report.dtype, report.settings.warm_cache, case.suite, *case.shape


def _with_peers(run: Run, case: CaseResult, runs: Sequence[Run]) -> Case:
    """Each peer comes from the newest run that has it on the same hardware. The reference stands in if none does."""
    variants = {name: passes for name, passes in _variants(run, case) if not passes[0].row.peer}
    for other in (each for each in runs if each.report.hardware.name == run.report.hardware.name):
        for twin in (each for each in other.report.cases if _identity(other, each) == _identity(run, case)):
            for name, passes in _variants(other, twin):
                if passes[0].row.peer:
                    variants.setdefault(name, passes)
    if sum(passes[0].row.peer for passes in variants.values()) > 1:
        variants.pop(REFERENCE, None)
    return Case(run, case, variants)


def _variants(run: Run, case: CaseResult) -> Iterator[tuple[str, list[Measurement]]]:
    measurements = [Measurement(run, result, row) for result in case.passes for row in result.rows]
    for name in dict.fromkeys(each.row.variant for each in measurements):
        yield name, [each for each in measurements if each.row.variant == name]
