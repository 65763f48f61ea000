"""What the pages say of the training steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from arcweld.bench._step.kernels import KINDS
from arcweld.bench._tables import figure

from . import cells, tables
from .cases import Case, Measurement
from .cells import BLANK, cell, variant_name

# Each model's name, and how many layers the whole of it has.
_MODELS = {
    "qwen3": ("Qwen3-1.7B", 28),
    "qwen3_8b": ("Qwen3-8B", 36),
    "qwen2": ("Qwen2.5-1.5B", 28),
    "qwen2_small": ("Qwen2.5-0.5B", 24),
    "llama": ("Llama 3.2 3B", 28),
    "qwen3_moe": ("Qwen3-30B-A3B", 48),
    "gpt_oss": ("gpt-oss-20b", 24),
    "qwen3_5": ("Qwen3.5-4B", 32),
}
_TRAINING = {"fp8": "FP8", "lora16": "LoRA", "graphed": "in a CUDA graph"}
# Two cards of one model differ by a few percent.
_UNLIKE_FLOORS = 1.1


@dataclass(frozen=True)
class Duel:
    """Arcweld beside the fastest peer, where both gave a right result."""

    case: Case
    ours: Measurement
    peer: Measurement
    speed_up: float


def title(case: Case) -> str:
    model, _, training = case.suite.rpartition("_step")
    name, all_layers = _MODELS.get(model, (model, None))
    sequences, tokens, layers = case.key.shape[:3]
    depth = [] if layers == all_layers else [f"{layers} layers"]
    options = [_TRAINING.get(word, word) for word in training.split("_") if word]
    return ", ".join([name, *depth, f"{sequences} × {tokens}", *options]) + cells.setup(case)


def duels(cases: Sequence[Case]) -> list[Duel]:
    found = []
    for case in cases:
        (ours,) = case.default
        if (peer := cells.fastest(case.peers, ours)) and (gain := cells.gain(ours, peer)):
            found.append(Duel(case, ours, peer, gain))
    return found


def headline(cases: Sequence[Case]) -> str:
    """The steps that Arcweld loses are named. Those measured only beside the plain model don't count."""
    rivalled = [case for case in cases if any(each.row.timing and each.row.variant != "plain" for each in case.peers)]
    found = duels(rivalled)
    wins, losses = [each for each in found if each.speed_up >= 1], [each for each in found if each.speed_up < 1]
    sentences = []
    if wins:
        gains = tables.span((each.speed_up for each in wins), ".2f")
        count = f"{len(wins)} of {len(found)}" if losses else f"all {len(wins)}"
        sentences.append(f"In {count} training steps, it is **{gains} times as fast as the fastest peer** measured.")
    if losses:
        named = "; ".join(f"{title(each.case)} ({each.speed_up:.2f} times that peer's speed)" for each in losses)
        sentences.append(f"It is slower on {named}.")
    return " ".join(sentences)


def _time_and_peak(passes: Sequence[Measurement], case: Case) -> str:
    text = cell(passes, lambda of, timing: f"{figure(1e3 * timing.seconds.median)}; {cells.gibibytes(of, timing)}")
    return text + (cells.apart(passes[0], case.default[0]) if passes and passes[0].row.timing else "")


def _floor(case: Case) -> str:
    timing = case.default[0].row.timing
    return figure(1e3 * timing.floor_seconds.median) if timing and timing.floor_seconds else BLANK


def overview(cases: Sequence[Case]) -> str:
    """A row for each step, and a column for each peer."""
    peers = list(dict.fromkeys(each.row.variant for case in cases for each in case.peers))
    rows = [
        [
            title(case),
            _floor(case),
            *(_time_and_peak(case.variants.get(name, []), case) for name in peers),
            _time_and_peak(case.default, case),
            cell(case.default, cells.floor_ratio),
            cells.speed_up(case.default, case.peers),
        ]
        for case in cases
    ]
    columns = ["Model, tokens", "Floor", *map(variant_name, peers), "**Arcweld**", "× floor", "Speed-up"]
    return tables.markdown(columns, rows)


def against_the_fastest(cases: Sequence[Case]) -> str:
    rows = [
        [
            title(each.case),
            variant_name(each.peer.row.variant),
            _time_and_peak([each.peer], each.case),
            _time_and_peak([each.ours], each.case),
            cells.speed_up([each.ours], [each.peer]),
        ]
        for each in duels(cases)
    ]
    return tables.markdown(["Model, tokens", "Fastest peer", "Its ms; GiB", "Arcweld's", "Speed-up"], rows)


def unlike_hosts(cases: Sequence[Case]) -> Iterator[str]:
    """A sentence for the peers of a step whose own run had another floor than Arcweld's."""

    def floor(of: Measurement) -> float | None:
        return of.row.timing.floor_seconds.median if of.row.timing and of.row.timing.floor_seconds else None

    for case in cases:
        ratios: dict[str, list[str]] = {}
        for peer in case.peers:
            ours, theirs = floor(case.default[0]), floor(peer)
            if ours and theirs and max(theirs / ours, ours / theirs) > _UNLIKE_FLOORS:
                ratios.setdefault(f"{theirs / ours:.1f}", []).append(variant_name(peer.row.variant))
        for ratio, names in ratios.items():
            yield f"{title(case)}: {' and '.join(names)} ran on a machine whose floor took {ratio} times as long."


def remarks(cases: Sequence[Case]) -> Iterator[str]:
    """What the runner said of the rows that were right, such as whose kernels they ran."""
    for case in cases:
        names: dict[str, list[str]] = {}
        for name, (each,) in case.variants.items():
            if each.row.status == "ok" and each.row.reason:
                names.setdefault(each.row.reason, []).append(variant_name(name))
        yield from (f"{title(case)}: in {' and '.join(each)}, {reason}." for reason, each in names.items())


def in_full(cases: Sequence[Case]) -> str:
    metrics = cells.time, cells.floor_ratio, cells.tokens_a_second, cells.gibibytes
    rows = []
    for case in cases:
        name = f"{title(case)}: `{case.suite}`"
        rows.append([name, "Floor", cell(case.default, cells.floor_time), *[BLANK] * len(metrics)])
        for variant, passes in case.variants.items():
            figures = (cell(passes, metric) for metric in metrics)
            rows.append([name, variant_name(variant), *figures, cells.speed_up(passes, case.peers)])
    columns = ["Model, tokens: suite", "Variant", "Step", "× floor", "Tokens/s", "Peak GiB", "Speed-up"]
    return tables.markdown(columns, rows, ditto=1)


def kernel_kinds(cases: Sequence[Case], without: Sequence[str]) -> str:
    """The milliseconds of GPU time in the floor's step, and in each variant's."""
    profiles = []
    for case in cases:
        profiles.append((title(case), "Floor", case.default[0].result.floor_kernel_seconds))
        for name, (each,) in case.variants.items():
            if name not in without and each.row.kernel_seconds:
                profiles.append((title(case), variant_name(name), each.row.kernel_seconds))
    kinds = dict.fromkeys([*KINDS, *(kind for *_, seconds in profiles for kind in seconds)])
    rows = [
        [*names, *(figure(1e3 * seconds[kind]) if kind in seconds else BLANK for kind in kinds)]
        for *names, seconds in profiles
    ]
    return tables.markdown(["Model, tokens", "Variant", *map(str.capitalize, kinds)], rows, ditto=1)
