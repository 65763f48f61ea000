"""A whole run: the ceilings, then each case, saved and printed as soon as it is finished."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from arcweld.bench import _hardware, _results
from arcweld.bench._ceilings import measure_ceilings
from arcweld.bench._clock import Clock
from arcweld.bench._cuda import CudaClock
from arcweld.bench._measure import Runner
from arcweld.bench._printer import Printer
from arcweld.bench._results import Report, Settings
from arcweld.bench._selection import Selection, dtype_name, requirements
from arcweld.bench._step.runner import StepRunner
from arcweld.bench._step.suite import StepSuite
from arcweld.bench._tables import case_sections, header_section


@contextmanager
def _progress_bar(title: str, done: int, total: int) -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # No thread refreshes it, since that would take turns with the timed code.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=done)
    if not console.is_terminal:
        yield lambda step: None
        return
    with bar:
        yield lambda step: bar.update(task, description=f"{title} {step}", refresh=True)


def _start_report(selection: Selection, clock: Clock, dtype: torch.dtype, settings: Settings) -> Report:
    hardware = _hardware.describe(clock.device)
    hardware.datasheet = _hardware.datasheet(hardware.name, dtype)
    if isinstance(clock, CudaClock):
        hardware.top_megahertz = clock.top_megahertz
    required = {name for job in selection.jobs for variant in job.variants for name in requirements(job.suite, variant)}
    return Report(
        format_version=_results.FORMAT_VERSION,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        complete=False,
        dtype=dtype_name(dtype),
        hardware=hardware,
        versions=_hardware.versions(clock, (name.replace(":", ".").partition(".")[0] for name in required)),
        settings=settings,
        ceilings=measure_ceilings(clock, dtype, settings.turn_seconds),
        left_out=selection.left_out,
        cases=[],
    )


def run(
    selection: Selection, clock: Clock, dtype: torch.dtype, settings: Settings, printer: Printer, json_file: Path | None
) -> Report:
    jobs = selection.jobs
    with _progress_bar("measuring the ceilings", 0, len(jobs)):
        report = _start_report(selection, clock, dtype, settings)
    printer.show(header_section(report))
    runner = Runner(clock, dtype, settings, report.ceilings)
    for done, job in enumerate(jobs):
        with _progress_bar(f"{job.suite.name} {'×'.join(map(str, job.shape))}", done, len(jobs)) as announce:
            if isinstance(job.suite, StepSuite):
                case = StepRunner(job.suite, job.shape, clock, dtype, settings).run(job.variants, announce)
            else:
                case = runner.run_case(job.suite, job.shape, job.variants, announce)
        report.cases.append(case)
        report.complete = len(report.cases) == len(jobs)
        try:
            if json_file:
                _results.save(report, json_file)
        finally:
            printer.show(*case_sections(case, report))
    return report


def failures(report: Report) -> list[str]:
    """The variants under test that gave no right result."""
    return [
        f"{case.suite} {case.label}, {result.name}: {row.variant}: {row.status}"
        for case in report.cases
        for result in case.passes
        for row in result.rows
        if row.status != "ok" and not row.peer
    ]
