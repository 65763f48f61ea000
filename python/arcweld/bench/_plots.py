"""One figure a suite: time, peak memory and share of the ceiling against size, with a row for each pass."""

import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from arcweld.bench._errors import UsageError
from arcweld.bench._files import replace_file
from arcweld.bench._metrics import least_seconds
from arcweld.bench._results import CaseResult, PassResult, Report, Row
from arcweld.bench._tables import duration
from arcweld.bench._text import plot_text

_MARKERS = "osD^vP*X"
# Ten strong colours, and then their pale twins.
_COLORS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]

Points = Sequence[tuple[str, PassResult]]


def _seconds(row: Row) -> float:
    return row.timing.seconds.median if row.timing else math.nan


def _draw_variants(
    axes: Axes, points: Points, variants: Sequence[str], value: Callable[[Row, PassResult], float]
) -> None:
    for index, variant in enumerate(variants):
        rows = {x: row for x, (_, result) in enumerate(points) for row in result.rows if row.variant == variant}
        values = {x: value(row, points[x][1]) for x, row in rows.items() if row.timing}
        if not values:
            continue
        under_test = not any(row.peer for row in rows.values())
        axes.plot(
            [values.get(x, math.nan) for x in range(len(points))],
            label=variant,
            color=_COLORS[index % len(_COLORS)],
            marker=_MARKERS[index % len(_MARKERS)],
            markersize=5,
            linewidth=2.6 if under_test else 1.1,
            zorder=3 if under_test else 2,
        )
        if wrong := [x for x in values if rows[x].status == "wrong"]:
            heights = [values[x] for x in wrong]
            axes.plot(wrong, heights, "o", color="black", fillstyle="none", markersize=11, label="outside tolerance")
    labels = [plot_text(label) for label, _ in points]
    axes.set_xticks(range(len(points)), labels, rotation=20, ha="right", fontsize=8)
    axes.set_xlim(-0.3, len(points) - 0.7)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _floor_seconds(result: PassResult) -> float:
    timings = (row.timing for row in sorted(result.rows, key=lambda row: row.peer) if row.timing)
    return next((timing.floor_seconds.median for timing in timings if timing.floor_seconds), math.nan)


def _draw_pass(panels: Sequence[Axes], points: Points, variants: Sequence[str], report: Report) -> None:
    time, memory, share = panels
    name = points[0][1].name.capitalize()

    _draw_variants(time, points, variants, lambda row, _: _seconds(row))
    if floor := next((result.floor for _, result in points if result.floor), None):
        time.plot([_floor_seconds(result) for _, result in points], "_--", color="gray", label=f"floor: {floor}")
    time.set(title=f"{name}: time", yscale="log")
    low, high = time.get_ylim()
    time.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    time.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    time.yaxis.set_minor_formatter(NullFormatter())

    _draw_variants(memory, points, variants, lambda row, _: (row.peak_bytes or 0) / 2**20)
    memory.set(title=f"{name}: peak {'memory' if points[0][1].tokens else 'extra memory'}", ylabel="MiB")
    most = memory.get_ylim()[1]
    memory.set_ylim(-0.03 * most, 1.03 * most)

    ceilings = report.ceilings
    _draw_variants(share, points, variants, lambda row, of: 100 * least_seconds(of.work, ceilings) / _seconds(row))
    share.axhline(100, color="gray", linewidth=0.8)
    share.set(title=f"{name}: share of the ceiling", ylabel="% of the measured ceiling")
    share.set_ylim(0, max(share.get_ylim()[1], 105))


def _figure(cases: Sequence[CaseResult], report: Report) -> Figure:
    passes: dict[str, list[tuple[str, PassResult]]] = {}
    for case in sorted(cases, key=lambda case: least_seconds(case.passes[0].work, report.ceilings)):
        for result in case.passes:
            passes.setdefault(result.name, []).append((case.label, result))
    variants = list(dict.fromkeys(row.variant for case in cases for result in case.passes for row in result.rows))

    figure = Figure(figsize=(13, 0.8 + 3.6 * len(passes)), layout="constrained")
    for panels, points in zip(figure.subplots(len(passes), 3, squeeze=False), passes.values(), strict=True):
        _draw_pass(panels, points, variants, report)
    dims = f" by {'×'.join(cases[0].dims)}" if cases[0].dims else ""
    figure.suptitle(plot_text(f"{cases[0].suite}{dims}, {report.dtype}, {report.hardware.name}"))
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    others = (name for name in lines if not name.startswith("_"))
    shown = [name for name in dict.fromkeys([*variants, *others]) if name in lines]
    # The labels come afterwards, since matplotlib before 3.10 drops those that start with an underscore.
    handles, blanks = [lines[name] for name in shown], [""] * len(shown)
    legend = figure.legend(handles, blanks, loc="outside lower center", ncols=7, frameon=False)
    for text, name in zip(legend.get_texts(), shown, strict=True):
        text.set_text(plot_text(name))
    return figure


def write_plots(report: Report, folder: Path) -> None:
    """`<suite>.png` for each suite that has a timed row."""
    suites: dict[str, list[CaseResult]] = {}
    for case in report.cases:
        if any(row.timing for result in case.passes for row in result.rows):
            suites.setdefault(case.suite, []).append(case)
    for suite, cases in suites.items():
        image = io.BytesIO()
        _figure(cases, report).savefig(image, format="png", dpi=110)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"can't write plots to {folder}: {error.strerror}") from error
        replace_file(folder / f"{suite}.png", image.getvalue())
