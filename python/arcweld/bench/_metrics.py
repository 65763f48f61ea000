"""Figures that follow from a row's time."""

from arcweld.bench._results import Ceilings, PassResult, Report, Row
from arcweld.bench._suite import Work

# Without a datasheet, this far above the best measured rate counts as impossible.
_PEAK_MARGIN = 1.25
# Traffic in one direction that is less than this share of the other's is ignored in choosing a ceiling.
_ONE_WAY = 0.01


def bandwidth_ceiling(work: Work, ceilings: Ceilings) -> float:
    if work.written < _ONE_WAY * work.read:
        return ceilings.read_bandwidth
    if work.read < _ONE_WAY * work.written:
        return ceilings.fill_bandwidth
    return ceilings.copy_bandwidth


def byte_seconds(work: Work, ceilings: Ceilings) -> float:
    return (work.read + work.written) / bandwidth_ceiling(work, ceilings)


def flop_seconds(work: Work, ceilings: Ceilings) -> float:
    return work.flops / ceilings.sustained_flops


def least_seconds(work: Work, ceilings: Ceilings) -> float:
    return max(byte_seconds(work, ceilings), flop_seconds(work, ceilings))


def speed_up(row: Row, result: PassResult) -> float | None:
    """Over the fastest other variant. A wrong result neither has a speed-up nor sets one."""
    times = {each.variant: each.timing.seconds.median for each in result.rows if each.timing and each.status == "ok"}
    own = times.pop(row.variant, None)
    return min(times.values()) / own if own and times else None


def above_peak(work: Work, seconds: float, report: Report) -> bool:
    ceilings = report.ceilings
    if sheet := report.hardware.datasheet:
        bandwidth, flops = sheet.bandwidth, sheet.flops
    else:
        bandwidth = _PEAK_MARGIN * max(ceilings.copy_bandwidth, ceilings.read_bandwidth, ceilings.fill_bandwidth)
        flops = _PEAK_MARGIN * max(ceilings.burst_flops, ceilings.sustained_flops)
    return (work.read + work.written) / seconds > bandwidth or work.flops / seconds > flops
