"""What one cell of a table says."""

from collections.abc import Callable, Sequence

from arcweld.bench._metrics import least_seconds
from arcweld.bench._results import Report, Timing
from arcweld.bench._tables import duration, figure, mebibytes

from .cases import Case, Measurement

BLANK = "–"
APART = "\\*"
Metric = Callable[[Measurement, Timing], str]

_VARIANTS = {
    "arcweld": "Arcweld",
    "arcweld-keep": "Arcweld, `recompute=False`",
    "arcweld-fewest": "Arcweld, `recompute=None`",
    "arcweld-recompute": "Arcweld, `recompute=True`",
    "arcweld-separate": "Arcweld, separate ops",
    "arcweld-in-place": "Arcweld, in place",
    "arcweld-packed": "Arcweld, packed",
    "arcweld-16-bit": "Arcweld, 16-bit",
    "cce": "Cut Cross Entropy",
    "cce-exact": "Cut Cross Entropy, exact",
    "compile": "`torch.compile`",
    "eager": "PyTorch eager",
    "eager-16-bit": "cuBLAS, 16-bit",
    "fla": "flash-linear-attention",
    "flashqla": "FlashQLA",
    "flashqla-packed": "FlashQLA, packed",
    "liger": "Liger",
    "liger-cutedsl": "Liger, CuTe DSL",
    "liger-in-place": "Liger, in place",
    "loop": "Loop over experts",
    "plain": "Plain",
    "quack": "quack",
    "torchao-rowwise": "torchao, row scales",
    "torchao-tensorwise": "torchao, tensor scales",
    "trl": "TRL",
    "two-stage": "Two-stage Triton",
}
_USUAL_GPU = "NVIDIA H100 80GB HBM3"
_USUAL_SETUP = {"cuda": ("bfloat16", "hopper"), "cpu": ("float32", "cpu")}


def time(_: Measurement, timing: Timing) -> str:
    return duration(timing.seconds.median)


def microseconds(_: Measurement, timing: Timing) -> str:
    return figure(timing.seconds.median * 1e6)


def floor_ratio(_: Measurement, timing: Timing) -> str:
    return f"{timing.floor_ratio.median:.2f}" if timing.floor_ratio else BLANK


def floor_time(_: Measurement, timing: Timing) -> str:
    return duration(timing.floor_seconds.median) if timing.floor_seconds else BLANK


def floor_microseconds(_: Measurement, timing: Timing) -> str:
    return figure(timing.floor_seconds.median * 1e6) if timing.floor_seconds else BLANK


def time_and_products(of: Measurement, timing: Timing) -> str:
    return f"{time(of, timing)}, {floor_ratio(of, timing)} G"


def microseconds_and_ratio(of: Measurement, timing: Timing) -> str:
    return microseconds(of, timing) + ("" if of.row.peer else f" ({floor_ratio(of, timing)}×)")


def share(of: Measurement, timing: Timing) -> str:
    return f"{100 * least_seconds(of.result.work, of.run.ceilings) / timing.seconds.median:.0f}"


def tokens_a_second(of: Measurement, timing: Timing) -> str:
    return f"{(of.result.tokens or 0) / timing.seconds.median:,.0f}"


def memory(of: Measurement, _: Timing) -> str:
    return BLANK if of.row.peak_bytes is None else mebibytes(of.row.peak_bytes)


def gibibytes(of: Measurement, _: Timing) -> str:
    return BLANK if of.row.peak_bytes is None else figure(of.row.peak_bytes / 2**30)


def cell(passes: Sequence[Measurement], metric: Metric) -> str:
    """A figure for each pass. That of a wrong result is marked."""

    def one(each: Measurement) -> str:
        if each.row.timing is None:
            return "OOM" if each.row.status == "out of memory" else "failed"
        return metric(each, each.row.timing) + ("†" if each.row.status == "wrong" else "")

    return " / ".join(map(one, passes)) or BLANK


def error(value: float | None) -> str:
    return BLANK if value is None else f"{value:.1e}".replace("e-0", "e-")


def output_error(passes: Sequence[Measurement]) -> str:
    results = (item for each in passes for item in each.row.accuracy.items())
    return error(max((accuracy.max_abs for name, accuracy in results if not name.startswith("grad_")), default=None))


def gradient_error(passes: Sequence[Measurement]) -> str:
    results = (item for each in passes for item in each.row.accuracy.items())
    return error(max((accuracy.relative_rms for name, accuracy in results if name.startswith("grad_")), default=None))


def right_seconds(of: Measurement) -> float | None:
    return of.row.timing.seconds.median if of.row.timing and of.row.status == "ok" else None


def fastest(rivals: Sequence[Measurement], beside: Measurement) -> Measurement | None:
    """In the same pass, and of those whose result is right."""
    right = (each for each in rivals if each.result.name == beside.result.name and right_seconds(each))
    return min(right, key=lambda each: right_seconds(each) or 0, default=None)


def gain(own: Measurement, rival: Measurement) -> float | None:
    ours, theirs = right_seconds(own), right_seconds(rival)
    return theirs / ours if ours and theirs else None


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 10 else 0}f}"


def apart(first: Measurement, second: Measurement) -> str:
    """The mark of a comparison between two runs."""
    return "" if first.run is second.run else APART


def speed_up(passes: Sequence[Measurement], rivals: Sequence[Measurement]) -> str:
    def one(each: Measurement) -> str:
        rival = fastest(rivals, each)
        return ratio(value) + apart(each, rival) if rival and (value := gain(each, rival)) else BLANK

    return " / ".join(map(one, passes)) if rivals else BLANK


def variant_name(name: str) -> str:
    if name.startswith("arcweld"):
        return "**" + _VARIANTS.get(name, f"Arcweld, `{name.removeprefix('arcweld-')}`") + "**"
    if name.endswith("-tuned"):
        return f"{variant_name(name.removesuffix('-tuned'))}, tuned"
    return _VARIANTS.get(name, f"`{name}`")


def gpu(run: Report) -> str:
    return "H100" if run.hardware.name == _USUAL_GPU else run.hardware.name.removeprefix("NVIDIA ")


def setup(case: Case) -> str:
    """What sets this case's run apart from the usual ones, to follow its shape."""
    run = case.run
    unusual = [each for each in (run.dtype, run.hardware.backend) if each not in _USUAL_SETUP[run.hardware.device_type]]
    if run.hardware.device_type == "cuda" and run.hardware.name != _USUAL_GPU:
        unusual.append(gpu(run))
    return "".join(f", {each}" for each in unusual) + (", warm" if run.settings.warm_cache else "")
