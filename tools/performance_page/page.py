"""Fills in the template."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from arcweld.bench._selection import find_suites

from . import cells, tables
from .commands import commands
from .plots import Plot
from .results import Case, Run, current_cases, load_runs

HOST_TIME = "host_time.json"
# A file whose name starts with one of these feeds that study's section, and outdates no file outside it.
STUDIES = ("head_shapes", "scaling")


class Page:
    def __init__(self, folder: Path) -> None:
        self._runs = load_runs(path for path in folder.glob("*.json") if path.name != HOST_TIME)
        self._pools = {
            name: current_cases([run for run in self._runs if _pool(run) == name]) for name in ("cuda", "cpu", *STUDIES)
        }
        self._shown: list[Case] = []
        self.plots: list[Plot] = []
        host_time = json.loads((folder / HOST_TIME).read_text()) if (folder / HOST_TIME).exists() else None
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        text = environment.from_string(Path(__file__).with_name("page.md.jinja").read_text()).render(
            cases=self._cases,
            commands=self._commands,
            plot=self._plot,
            cells=cells,
            tables=tables,
            gpu_runs={run for case in self._pools["cuda"] for run in case.runs},
            host_time=host_time,
        )
        self.text = re.sub(r"\n{3,}", "\n\n", text)

    def _cases(self, *names: str, pool: str = "cuda", without: Sequence[str] = ()) -> list[Case]:
        """Those of these suites or families, in that order and then by shape."""
        suites = [suite.name for suite in find_suites(names) if suite.name not in without]
        found = (case for case in self._pools[pool] if case.suite in suites)
        return sorted(found, key=lambda case: (suites.index(case.suite), cells.setup(case), case.source.shape))

    def _commands(self, cases: Sequence[Case]) -> str:
        self._shown += cases
        return commands(cases) if cases else ""

    def _plot(self, cases: Sequence[Case]) -> str:
        if not cases:
            return ""
        self.plots.append(Plot([case for case in cases if cells.setup(case) == cells.setup(cases[0])]))
        return f"![`{cases[0].suite}`: time, memory and share of the ceiling](results/{self.plots[-1].file})"

    def unshown(self) -> list[str]:
        """The current cases that no section takes."""
        cases = (case for pool in self._pools.values() for case in pool if case not in self._shown)
        return [f"{case.run.file}: {case.suite} {case.source.label}" for case in cases]

    def uses(self) -> Iterator[str]:
        """What the page takes from each file, for whoever must judge whether it is still current."""
        for run in self._runs:
            ours = dict.fromkeys(case.suite for case in self._shown if case.run is run)
            has_peers = any(run in case.runs for case in self._shown)
            use = f"Arcweld's {', '.join(ours)}" if ours else "only peers" if has_peers else "nothing: delete it"
            yield f"{run.report.started[:16]} {run.file}: {use}"
        yield from (f"No section shows {case}" for case in self.unshown())


def _pool(run: Run) -> str:
    return next((study for study in STUDIES if run.file.startswith(study)), run.report.hardware.device_type)
