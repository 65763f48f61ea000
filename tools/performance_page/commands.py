"""The commands that repeat a run, and what it ran on, from its result file."""

import textwrap
from collections.abc import Iterator, Sequence

import torch

from arcweld._cli import _FULL
from arcweld.bench._hardware import summary
from arcweld.bench._results import Report
from arcweld.bench._selection import all_variants, choose_dtype, default_shapes, dtype_name, find_suites

from .results import Case, Run

_WIDTH = 118
_UNLISTED_VERSIONS = ("arcweld", "python", "triton")


def commands(cases: Sequence[Case]) -> str:
    """A block with each run that these cases show."""
    lines = []
    for run in sorted({run for case in cases for run in case.runs}, key=lambda run: (run.report.started, run.file)):
        shown = [case for case in cases if run in case.runs]
        lines += _wrap(_heading(run, has_ours=any(case.run is run for case in shown)).split(), "# ", "\n#   ")
        for words in _invocations(run.report, list(dict.fromkeys(case.suite for case in shown))):
            lines += _wrap(words, "arcweld bench ", " \\\n    ")
    return "\n".join(["```sh", *lines, "```"])


def _wrap(words: Sequence[str], start: str, line_break: str) -> list[str]:
    """An option stays on one line with its value."""
    text = " ".join(word.replace(" ", "\0") for word in words)
    lines = textwrap.wrap(start + text, _WIDTH - 4, break_on_hyphens=False)
    return [line_break.join(lines).replace("\0", " ")]


def _heading(run: Run, *, has_ours: bool) -> str:
    report = run.report
    versions = ", ".join(f"{name}\0{each}" for name, each in report.versions.items() if name not in _UNLISTED_VERSIONS)
    return f"{run.file}{'' if has_ours else ', for the peers'}: {summary(report.hardware)}; {versions}"


def _invocations(report: Report, suites: Sequence[str]) -> Iterator[list[str]]:
    """`--shape` holds for all of a command's suites, so those with other shapes get another command."""
    device = torch.device(report.hardware.device_type)
    groups: dict[tuple[str, ...], list[str]] = {}
    for suite in find_suites(suites):
        shapes = [tuple(case.shape) for case in report.cases if case.suite == suite.name]
        chosen = [] if set(shapes) == set(default_shapes(suite, device)) else shapes
        groups.setdefault(tuple(f"--shape {','.join(map(str, shape))}" for shape in chosen), []).append(suite.name)
    for shape_options, names in groups.items():
        yield [*names, *shape_options, *_variant_options(report, names), *_other_options(report, device)]


def _variant_options(report: Report, suites: Sequence[str]) -> list[str]:
    rows = (row for case in report.cases if case.suite in suites for row in case.passes[0].rows)
    present = dict.fromkeys(row.variant for row in rows)
    is_whole = all(
        variant.name in present or any(line.startswith(f"{suite.name}: {variant.name} ") for line in report.left_out)
        for suite in find_suites(suites)
        for variant in all_variants(suite)
    )
    return [] if is_whole else [f"--variant {name}" for name in present]


def _other_options(report: Report, device: torch.device) -> list[str]:
    settings = report.settings
    is_needed = {
        "--device cpu": device.type == "cpu",
        f"--dtype {report.dtype}": report.dtype != dtype_name(choose_dtype(None, device)),
        f"--budget {settings.budget_seconds:g}": settings.budget_seconds != _FULL.budget_seconds,
        f"--turn {settings.turn_seconds:g}": settings.turn_seconds != _FULL.turn_seconds,
        f"--min-reps {settings.least_repetitions}": settings.least_repetitions != _FULL.least_repetitions,
        "--warm": settings.warm_cache,
        "--max-autotune": settings.max_autotune,
    }
    return [option for option, needed in is_needed.items() if needed]
