"""The ops' tables. Each takes its rows and its columns from the cases that it is given."""

from collections.abc import Callable, Iterable, Sequence
from itertools import permutations

from arcweld.bench._metrics import least_seconds

from . import cells
from .cases import Case, Measurement
from .cells import BLANK, Metric, cell, variant_name

_SCALE = 10


def markdown(columns: Sequence[str], rows: Sequence[Sequence[str]], *, ditto: int = 0) -> str:
    """Leaves out columns with no figure, and what the first `ditto` cells repeat of the row above."""
    if not rows:
        return ""
    kept = [index for index in range(len(columns)) if any(row[index].strip(f"{BLANK} /") for row in rows)]
    body = [
        ["" if index < ditto and row[: index + 1] == above[: index + 1] else row[index] for index in kept]
        for above, row in zip([(), *rows], rows, strict=False)
    ]
    lines = [[columns[index] for index in kept], ["---"] * len(kept), *body]
    return "\n".join("|" + "".join(f" {text} |" if text else " |" for text in line) for line in lines)


def span(values: Iterable[float], style: str | Callable[[float], str]) -> str:
    ordered = sorted(values)
    ends = (style(value) if callable(style) else format(value, style) for value in ordered[:1] + ordered[-1:])
    return " to ".join(dict.fromkeys(ends)) or BLANK


def _times(sizes: Iterable[object]) -> str:
    return " × ".join(map(str, sizes))


def _shape(case: Case) -> str:
    return _times(case.source.shape) + cells.setup(case)


def _suite_columns(cases: Sequence[Case]) -> tuple[list[str], list[list[str]]]:
    return ["Suite", "Shape"], [[f"`{case.suite}`, {_times(case.source.dims)}", _shape(case)] for case in cases]


def _shape_columns(cases: Sequence[Case]) -> tuple[list[str], list[list[str]]]:
    """The headings and cells that name each case. One suite's constant sizes go to the heading."""
    if len({case.suite for case in cases}) != 1:
        return _suite_columns(cases)
    dims = cases[0].source.dims
    sizes = [{case.source.shape[index] for case in cases} for index in range(len(dims))]
    varying = [index for index, each in enumerate(sizes) if len(each) > 1] or list(range(len(dims)))
    constant = ", ".join(f"{dims[index]} = {min(each)}" for index, each in enumerate(sizes) if index not in varying)
    heading = _times(dims[index] for index in varying) + (f", at {constant}" if constant else "")
    return [heading], [[_times(case.source.shape[index] for index in varying) + cells.setup(case)] for case in cases]


def _variants(cases: Sequence[Case]) -> list[str]:
    """Arcweld's first."""
    names = [*(name for case in cases for name in case.ours), *(name for case in cases for name in case.variants)]
    return list(dict.fromkeys(names))


def with_peers(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.peers]


def with_settings(cases: Sequence[Case]) -> list[Case]:
    """Those in which a peer ran at another setting than its default."""
    return [case for case in cases if any(each.row.variant.endswith(("-tuned", "-in-place")) for each in case.peers)]


def by_variant(
    cases: Sequence[Case], metric: Metric, first: tuple[str, Metric] | None = None, *, speed_up: bool = True
) -> str:
    """A row for each case and a column for each variant. `first` is a further column, about Arcweld's default."""
    headings, names = _shape_columns(cases)
    variants, (title, first_metric) = _variants(cases), first or ("", None)
    rows = [
        [
            *name,
            cell(case.default, first_metric) if first_metric else BLANK,
            *(cell(case.variants.get(variant, []), metric) for variant in variants),
            cells.speed_up(case.default, case.peers) if speed_up else BLANK,
        ]
        for name, case in zip(names, cases, strict=True)
    ]
    return markdown([*headings, title, *map(variant_name, variants), "Speed-up"], rows, ditto=len(headings) - 1)


def by_shape(cases: Sequence[Case], metric: Metric) -> str:
    """A row for each suite and variant, and a column for each shape."""
    shapes = list(dict.fromkeys(_shape(case) for case in sorted(cases, key=lambda case: case.source.shape)))
    rows = []
    for suite in dict.fromkeys(case.suite for case in cases):
        own = {_shape(case): case for case in cases if case.suite == suite}
        for variant in _variants(list(own.values())):
            passes = (own[shape].variants.get(variant, []) if shape in own else [] for shape in shapes)
            rows.append([f"`{suite}`", variant_name(variant), *(cell(each, metric) for each in passes)])
    return markdown(["Suite", "Variant", *shapes], rows, ditto=1)


def head(cases: Sequence[Case], output: str) -> str:
    columns = [
        "N × H × V",
        "Variant",
        "Forward",
        "Forward + backward",
        "Extra MiB",
        f"{output} error",
        "Gradient error",
    ]
    rows = [
        [
            _shape(case),
            variant_name(name),
            cell(passes[:1], cells.time_and_products),
            cell(passes[1:], cells.time_and_products),
            cell(passes, cells.memory).replace("†", ""),
            cells.output_error(passes),
            cells.gradient_error(passes),
        ]
        for case in cases
        for name, passes in case.variants.items()
    ]
    return markdown(columns, rows, ditto=1)


def on_the_cpu(cases: Sequence[Case]) -> str:
    """The suites' peers are too various to have a column each."""
    headings, names = _suite_columns(cases)
    rows = []
    for name, case in zip(names, cases, strict=True):
        ours, peers = case.default, case.peers
        fastest = dict.fromkeys(rival.row.variant for each in ours if (rival := cells.fastest(peers, each)))
        threads, rivals = str(case.run.hardware.processors), " / ".join(map(variant_name, fastest)) or BLANK
        rows.append([*name, threads, cell(ours, cells.time), rivals, cells.speed_up(ours, peers)])
    return markdown([*headings, "Threads", "**Arcweld**", "Fastest peer", "Speed-up"], rows, ditto=len(headings))


def tenfold_pairs(cases: Sequence[Case]) -> list[tuple[Case, Case]]:
    """The cases that differ only in that one size is ten times as large."""

    def is_tenfold(small: Case, large: Case) -> bool:
        if (small.suite, cells.setup(small)) != (large.suite, cells.setup(large)):
            return False
        sizes = zip(small.source.shape, large.source.shape, strict=True)
        return [after / before for before, after in sizes if after != before] == [_SCALE]

    return [pair for pair in permutations(cases, 2) if is_tenfold(*pair)]


def growth(pairs: Sequence[tuple[Case, Case]]) -> str:
    def work(of: Measurement) -> float:
        return least_seconds(of.result.work, of.run.ceilings)

    rows = []
    for small, large in pairs:
        for name in (name for name in small.ours if name in large.ours):
            passes = list(zip(small.variants[name], large.variants[name], strict=True))
            quantities = work, cells.right_seconds, lambda of: of.row.peak_bytes
            ratios = (" / ".join(_ratio(of(before), of(after)) for before, after in passes) for of in quantities)
            times = cell(large.variants[name], cells.time)
            rows.append([f"`{small.suite}`", _shape(large), variant_name(name), times, *ratios])
    return markdown(["Suite", "Larger shape", "Variant", "Its time", "Work", "Time", "Extra memory"], rows, ditto=2)


def _ratio(before: float | None, after: float | None) -> str:
    return f"{after / before:.1f}×" if before and after else BLANK
