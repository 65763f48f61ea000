"""The ops at a glance, and the machines."""

from collections.abc import Iterable, Mapping, Sequence

from arcweld.bench._hardware import summary
from arcweld.bench._results import Ceilings, Report

from . import cells
from .cases import Case
from .cells import BLANK, variant_name
from .tables import markdown, span

_PLATFORM = ("torch", "cuda", "driver")
_UNLISTED = ("arcweld", "python", "triton")
_CEILINGS = {
    "Copy, GB/s": ("copy_bandwidth", 1e9, ",.0f"),
    "Read": ("read_bandwidth", 1e9, ",.0f"),
    "Fill": ("fill_bandwidth", 1e9, ",.0f"),
    "cuBLAS in a burst, TFLOP/s": ("burst_flops", 1e12, ".0f"),
    "Sustained": ("sustained_flops", 1e12, ".0f"),
    "Empty kernel in a graph, µs": ("empty_kernel", 1e-6, ".2f"),
    "With dependent launch": ("dependent_empty_kernel", 1e-6, ".2f"),
}
# Besides each suite's first variant.
_FURTHER_VARIANTS = ("arcweld-keep",)


def ops(cases: Sequence[Case], links: Mapping[str, str]) -> str:
    """A row for each suite, with the range over its shapes of its last pass."""
    rows = []
    for suite in dict.fromkeys(case.suite for case in cases):
        own = [case for case in cases if case.suite == suite]
        rows.append([f"[`{suite}`]({links[suite]})", *_ranges(own, [case.ours[0] for case in own])])
        for name in _FURTHER_VARIANTS:
            if some := [case for case in own if name in case.ours[1:]]:
                option = variant_name(name).strip("*").removeprefix("Arcweld")
                rows.append([f"`{suite}`{option}", *_ranges(some, [name] * len(some))])
    return markdown(["Suite", "GPU", "Floor", "× floor", "Fastest peers", "Speed-up", "× their memory"], rows)


def _ranges(cases: Sequence[Case], variants: Sequence[str]) -> list[str]:
    last = [(case, case.variants[name][-1]) for case, name in zip(cases, variants, strict=True)]
    right = [(case, ours) for case, ours in last if cells.right_seconds(ours)]
    ratios = [timing.floor_ratio.median for _, ours in right if (timing := ours.row.timing) and timing.floor_ratio]
    floor = right[0][1].result.floor if ratios and len(ratios) == len(right) else None
    pairs = [(ours, peer) for case, ours in right if (peer := cells.fastest(case.peers, ours))]
    gains = span(filter(None, (cells.gain(*pair) for pair in pairs)), cells.ratio)
    peaks = [(ours.row.peak_bytes or 0, peer.row.peak_bytes or 0) for ours, peer in pairs]
    # A ratio to next to nothing says nothing.
    memory = [ours / theirs for ours, theirs in peaks] if all(theirs >= 2**20 for _, theirs in peaks) else []
    return [
        ", ".join(sorted({cells.gpu(case.run) for case in cases})),
        floor or BLANK,
        span(ratios, ".2f") if floor else BLANK,
        "; ".join(dict.fromkeys(variant_name(peer.row.variant.removesuffix("-tuned")) for _, peer in pairs)) or BLANK,
        gains + max((cells.apart(*pair) for pair in pairs), default=""),
        span(memory, ".2f"),
    ]


def _versions(runs: Iterable[Report], *, of_platform: bool) -> str:
    found: dict[str, set[str]] = {}
    for run in runs:
        for name, version in run.versions.items():
            if name not in _UNLISTED and (name in _PLATFORM) == of_platform:
                found.setdefault(name, set()).add(version)
    names = [name for name in _PLATFORM if name in found] if of_platform else sorted(found)
    return ", ".join(f"{name} {' or '.join(sorted(found[name]))}" for name in names) or BLANK


def machines(runs: Sequence[Report]) -> str:
    rows = []
    for name in sorted({summary(run.hardware) for run in runs}):
        own = [run for run in runs if summary(run.hardware) == name]
        rows.append([name, _versions(own, of_platform=True), _versions(own, of_platform=False)])
    return markdown(["Machine", "Platform", "Peers and hosts"], rows)


def ceilings(runs: Sequence[Report]) -> str:
    cards: dict[str, list[Ceilings]] = {}
    for run in runs:
        if run.hardware.device_type == "cuda" and run.dtype == "bfloat16":
            cards.setdefault(cells.gpu(run), []).append(run.ceilings)

    def column(card: str, field: str, unit: float, style: str) -> str:
        return span((value / unit for each in cards[card] if (value := getattr(each, field))), style)

    rows = [[card, *(column(card, *each) for each in _CEILINGS.values())] for card in sorted(cards)]
    return markdown(["GPU", *_CEILINGS], rows)
