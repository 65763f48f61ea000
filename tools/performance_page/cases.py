"""The stored rows, by case."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from arcweld.bench import _results
from arcweld.bench._results import CaseResult, PassResult, Report, Row
from arcweld.bench._selection import all_variants, find_suites

from .store import Key, key_of


@dataclass(frozen=True, eq=False)
class Measurement:
    """A row, with the run whose ceilings and the pass whose work it is held against."""

    run: Report
    case: CaseResult
    result: PassResult
    row: Row


@dataclass(frozen=True, eq=False)
class Case:
    """Each variant has a measurement for every pass. Arcweld's come first."""

    key: Key
    variants: dict[str, list[Measurement]]

    @property
    def suite(self) -> str:
        return self.key.suite

    @property
    def ours(self) -> list[str]:
        return [name for name, passes in self.variants.items() if not passes[0].row.peer]

    @property
    def default(self) -> list[Measurement]:
        return next(iter(self.variants.values()))

    @property
    def peers(self) -> list[Measurement]:
        return [each for passes in self.variants.values() for each in passes if each.row.peer]

    @property
    def run(self) -> Report:
        return self.default[0].run

    @property
    def source(self) -> CaseResult:
        return self.default[0].case

    @property
    def is_step(self) -> bool:
        return self.default[0].result.name == "training step"


def load_cases(paths: Iterable[Path]) -> list[Case]:
    """Suites and variants are in the order of `arcweld bench --list`."""
    found: dict[Key, dict[str, list[Measurement]]] = {}
    for run in (run for path in sorted(paths) for run in _results.load_runs(path)):
        for case in run.cases:
            variants = found.setdefault(key_of(run, case), {})
            for result in case.passes:
                for row in result.rows:
                    variants.setdefault(row.variant, []).append(Measurement(run, case, result, row))
    listed = {suite.name: [each.name for each in all_variants(suite)] for suite in find_suites([])}

    def place(name: str, among: Iterable[str]) -> int:
        return [*among, name].index(name)

    def in_order(key: Key) -> Case:
        variants = found[key]
        names = sorted(variants, key=lambda name: (variants[name][0].row.peer, place(name, listed.get(key.suite, []))))
        return Case(key, {name: variants[name] for name in names})

    return [in_order(key) for key in sorted(found, key=lambda key: (place(key.suite, listed), key.suite, key.shape))]
