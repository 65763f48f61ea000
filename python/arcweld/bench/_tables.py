"""What a report says, as sections of text."""

from collections.abc import Iterator

from arcweld.bench._hardware import summary
from arcweld.bench._metrics import above_peak, bandwidth_ceiling, speed_up
from arcweld.bench._printer import Section
from arcweld.bench._results import Accuracy, CaseResult, PassResult, Report, Row

_BLANK = "–"
_TERA = 1e12
_GIGA = 1e9


def figure(value: float) -> str:
    """Three significant digits or all the whole ones, and no exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def mebibytes(count: int) -> str:
    return figure(count / 2**20) if count else "0"


def case_title(case: CaseResult) -> str:
    is_shape = case.label == "×".join(map(str, case.shape))
    return f"{case.suite} {'×'.join(case.dims)} = {case.label}" if is_shape else f"{case.suite} {case.label}"


def header_section(report: Report) -> Section:
    hardware, ceilings, sheet = report.hardware, report.ceilings, report.hardware.datasheet
    notes = [
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        f"Measured GB/s: copy {figure(ceilings.copy_bandwidth / _GIGA)}, "
        f"read {figure(ceilings.read_bandwidth / _GIGA)}, fill {figure(ceilings.fill_bandwidth / _GIGA)}",
        f"Measured TFLOP/s: {figure(ceilings.burst_flops / _TERA)} in a burst, "
        f"{figure(ceilings.sustained_flops / _TERA)} sustained",
    ]
    if ceilings.empty_kernel and ceilings.dependent_empty_kernel:
        plain, dependent = duration(ceilings.empty_kernel), duration(ceilings.dependent_empty_kernel)
        notes.append(f"Empty kernel in a graph: {plain}, or {dependent} with dependent launch")
    if sheet:
        notes.append(f"Datasheet: {figure(sheet.bandwidth / _GIGA)} GB/s, {figure(sheet.flops / _TERA)} TFLOP/s")
    notes.append("% is of the measured ceiling" + (", and in brackets of the datasheet's" if sheet else ""))
    notes += [f"Left out of {line}" for line in report.left_out]
    cache = "warm" if report.settings.warm_cache else "cold"
    return Section(
        f"{summary(hardware)}; {hardware.backend or 'no'} back end, {report.dtype}, {cache} cache", notes=notes
    )


def _rate_cells(amount: int, seconds: float, unit: float, ceiling: float, datasheet: float | None) -> list[str]:
    if not amount:
        return [_BLANK, _BLANK]
    rate = amount / seconds
    share = f"{100 * rate / ceiling:.0f}"
    return [figure(rate / unit), f"{share} ({100 * rate / datasheet:.0f})" if datasheet else share]


def _failure_cells(row: Row, blanks: int) -> list[str]:
    return [row.variant, "OOM" if row.status == "out of memory" else row.status.upper(), *[_BLANK] * blanks]


def _speed_cells(row: Row, result: PassResult, report: Report) -> list[str]:
    if row.timing is None:
        return _failure_cells(row, 8)
    work, sheet = result.work, report.hardware.datasheet
    seconds, ratio, gain = row.timing.seconds, row.timing.floor_ratio, speed_up(row, result)
    bandwidth, flops = bandwidth_ceiling(work, report.ceilings), report.ceilings.sustained_flops
    return [
        row.variant,
        duration(seconds.median) + ("!" if above_peak(work, seconds.median, report) else ""),
        f"{100 * seconds.spread:.1f}",
        figure(ratio.median) if ratio else _BLANK,
        f"{gain:.2f}" if gain else "WRONG" if row.status == "wrong" else _BLANK,
        *_rate_cells(work.read + work.written, seconds.median, _GIGA, bandwidth, sheet.bandwidth if sheet else None),
        *_rate_cells(work.flops, seconds.median, _TERA, flops, sheet.flops if sheet else None),
        _BLANK if row.peak_bytes is None else mebibytes(row.peak_bytes),
    ]


def _speed_table(result: PassResult, report: Report) -> tuple[list[str], list[list[str]]]:
    columns = ["variant", "time", "±%", "× floor", "speed-up", "GB/s", "%", "TFLOP/s", "%", "MiB"]
    return columns, [_speed_cells(row, result, report) for row in result.rows]


def _step_table(result: PassResult, report: Report) -> tuple[list[str], list[list[str]]]:
    columns = ["variant", "time", "±%", "× floor", "× best peer", "tokens/s", "TFLOP/s", "%", "GiB"]
    sheet = report.hardware.datasheet
    right_peers = [row.timing for row in result.rows if row.peer and row.status == "ok" and row.timing]
    best = min((timing.seconds.median for timing in right_peers), default=None)

    def cells(row: Row) -> list[str]:
        if row.timing is None:
            return _failure_cells(row, len(columns) - 2)
        seconds, ratio = row.timing.seconds.median, row.timing.floor_ratio
        return [
            row.variant,
            duration(seconds),
            f"{100 * row.timing.seconds.spread:.1f}",
            figure(ratio.median) if ratio else _BLANK,
            "WRONG" if row.status == "wrong" else f"{best / seconds:.2f}" if best else _BLANK,
            figure((result.tokens or 0) / seconds),
            *_rate_cells(
                result.work.flops, seconds, _TERA, report.ceilings.sustained_flops, sheet.flops if sheet else None
            ),
            figure((row.peak_bytes or 0) / 2**30),
        ]

    return columns, [cells(row) for row in result.rows]


def _kernel_section(case: CaseResult, result: PassResult) -> Section | None:
    profiles = {"floor": result.floor_kernel_seconds} | {row.variant: row.kernel_seconds for row in result.rows}
    profiles = {name: seconds for name, seconds in profiles.items() if seconds}
    if not profiles:
        return None
    kinds = dict.fromkeys(kind for seconds in profiles.values() for kind in seconds)
    rows = [
        [kind, *(figure(1e3 * seconds[kind]) if kind in seconds else _BLANK for seconds in profiles.values())]
        for kind in kinds
    ]
    total = ["all", *(figure(1e3 * sum(seconds.values())) for seconds in profiles.values())]
    return Section(f"{case_title(case)}: GPU time by kind of kernel, in ms", ["kind", *profiles], [*rows, total])


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _speed_notes(result: PassResult, report: Report) -> Iterator[str]:
    timings = {row.variant: row.timing for row in result.rows if row.timing}
    if floors := [timing.floor_seconds.median for timing in timings.values() if timing.floor_seconds]:
        beside = "" if result.tokens else " beside the variants"
        yield f"Floor: {result.floor}, {_span(duration(min(floors)), duration(max(floors)))}{beside}"
    if result.floor_failure:
        yield f"No floor: {result.floor_failure}"
    if replayed := [name for name, timing in timings.items() if timing.method == "graph"]:
        yield f"Replayed in a CUDA graph: {', '.join(replayed)}"
    if waiting := [name for name, timing in timings.items() if timing.synchronizes]:
        yield f"Synchronises with the host, so the time includes launch overhead: {', '.join(waiting)}"
    if capped := [timing.megahertz for timing in timings.values() if timing.power_capped and timing.megahertz]:
        clocks = _span(str(min(capped)), str(max(capped)))
        yield f"The power cap was active: the clock ran at {clocks} MHz, of {report.hardware.top_megahertz}"
    if fast := [name for name, timing in timings.items() if above_peak(result.work, timing.seconds.median, report)]:
        yield f"! Above the hardware's peak, so cached or doing less than the stated work: {', '.join(fast)}"
    if result.tokens and timings and not any(row.accuracy for row in result.rows):
        yield "Not checked: the model doesn't fit in float64"
    for row in result.rows:
        if row.status != "ok":
            yield f"{row.variant}: {row.status}: {row.reason}"
        elif row.reason:
            yield f"{row.variant}: {row.reason}"


def _accuracy_section(case: CaseResult) -> Section | None:
    """Each result's error in the pass where it was worse."""
    errors: dict[str, dict[str, list[Accuracy]]] = {}
    for row in (row for result in case.passes for row in result.rows):
        for name, accuracy in row.accuracy.items():
            errors.setdefault(row.variant, {}).setdefault(name, []).append(accuracy)
    if not errors:
        return None
    names = list(dict.fromkeys(name for by_name in errors.values() for name in by_name))
    outputs = [name for name in names if not name.startswith("grad_")]

    def cell(values: Iterator[float]) -> str:
        worst = max(values, default=None)
        return _BLANK if worst is None else f"{worst:.1e}" if worst else "0"

    rows = [
        [
            variant,
            *(cell(each.relative_rms for each in by_name.get(name, ())) for name in names),
            *(cell(each.max_abs for each in by_name.get(name, ())) for name in outputs),
        ]
        for variant, by_name in errors.items()
    ]
    columns = ["variant", *names, *(f"{name}, max abs" for name in outputs)]
    return Section(f"{case_title(case)}: relative RMS error against float64", columns, rows)


def case_sections(case: CaseResult, report: Report) -> list[Section]:
    sections = [
        Section(
            f"{case_title(case)}: {result.name}",
            *(_step_table if result.name == "training step" else _speed_table)(result, report),
            list(_speed_notes(result, report)),
        )
        for result in case.passes
    ]
    details = [*(_kernel_section(case, result) for result in case.passes), _accuracy_section(case)]
    return [*sections, *filter(None, details)]


def report_sections(report: Report) -> list[Section]:
    sections = [header_section(report), *(section for case in report.cases for section in case_sections(case, report))]
    return sections if report.complete else [*sections, Section("The run was interrupted, so cases are missing.")]
