"""The result file. Times are in seconds, sizes in bytes, and rates in bytes or FLOPs a second."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from arcweld.bench._errors import UsageError
from arcweld.bench._files import replace_file
from arcweld.bench._suite import Work

FORMAT_VERSION: Final = 1
# Far below any measurement's noise.
_COMPACT_DIGITS = 8

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Status = Literal["ok", "wrong", "error", "out of memory"]
PassName = Literal["forward", "forward + backward", "training step"]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", validate_assignment=True)


class Settings(_Record):
    budget_seconds: float
    least_repetitions: int
    turn_seconds: float
    warm_cache: bool = False
    max_autotune: bool = False


class Datasheet(_Record):
    bandwidth: Positive
    flops: Positive


class Hardware(_Record):
    device_type: str
    name: str
    processors: int
    backend: str | None
    memory: int | None = None
    top_megahertz: PositiveInt | None = None
    datasheet: Datasheet | None = None


class Ceilings(_Record):
    copy_bandwidth: Positive
    read_bandwidth: Positive
    fill_bandwidth: Positive
    burst_flops: Positive
    sustained_flops: Positive
    empty_kernel: Positive | None = None
    dependent_empty_kernel: Positive | None = None


class Estimate(_Record):
    """A median, and half the interquartile range as a share of it."""

    median: Positive
    spread: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    samples: PositiveInt

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        low, median, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
        return cls(median=median, spread=max(high - low, 0) / 2 / median, samples=len(samples))

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio to an independent estimate."""
        spread = math.hypot(self.spread, other.spread)
        return Estimate(median=self.median / other.median, spread=spread, samples=self.samples)


class Timing(_Record):
    seconds: Estimate
    floor_seconds: Estimate | None
    floor_ratio: Estimate | None
    method: str
    calls_per_batch: PositiveInt
    flushed: bool
    synchronizes: bool
    megahertz: NonNegativeInt | None
    power_capped: bool


class Accuracy(_Record):
    relative_rms: NonNegativeFloat
    relative_rms_limit: NonNegativeFloat
    max_abs: NonNegativeFloat
    max_abs_limit: NonNegativeFloat | None


class Row(_Record):
    variant: str
    peer: bool
    status: Status
    reason: str | None = None
    timing: Timing | None = None
    peak_bytes: NonNegativeInt | None = None
    accuracy: dict[str, Accuracy] = {}
    kernel_seconds: dict[str, Positive] = {}


class PassResult(_Record):
    name: PassName
    work: Work
    tokens: PositiveInt | None = None
    floor: str | None = None
    floor_failure: str | None = None
    floor_kernel_seconds: dict[str, Positive] = {}
    rows: list[Row]


class CaseResult(_Record):
    suite: str = Field(pattern=r"^[\w-]+$")  # It names the plot's file.
    dims: list[str]
    shape: list[int]
    label: str
    passes: list[PassResult] = Field(min_length=1)


class Report(_Record):
    format_version: Literal[1]
    started: str
    complete: bool
    dtype: str
    hardware: Hardware
    versions: dict[str, str]
    settings: Settings
    ceilings: Ceilings
    left_out: list[str]
    cases: list[CaseResult]


def save(report: Report, path: Path) -> None:
    replace_file(path, report.model_dump_json(indent=1).encode() + b"\n")


def save_runs(runs: Sequence[Report], path: Path) -> None:
    """As JSON Lines, with rounded numbers and without defaults."""

    def line(run: Report) -> str:
        text = run.model_dump_json(exclude_defaults=True)
        document = json.loads(text, parse_float=lambda number: float(f"{float(number):.{_COMPACT_DIGITS}g}"))
        return json.dumps(document, separators=(",", ":"), ensure_ascii=False) + "\n"

    replace_file(path, "".join(map(line, runs)).encode())


def load_runs(path: Path) -> list[Report]:
    """A `.jsonl` file has a run on each line. Any other is one run."""
    try:
        content = path.read_bytes()
        texts = content.strip().split(b"\n") if path.suffix == ".jsonl" else [content]
        documents = [json.loads(text) for text in texts]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    return [_validate(document, path) for document in documents]


def load(path: Path) -> Report:
    first, *others = load_runs(path)
    if others:
        raise UsageError(f"{path} holds {1 + len(others)} runs, and this takes one: save one of its lines as a file")
    return first


def _validate(document: object, path: Path) -> Report:
    if not isinstance(document, dict) or "format_version" not in document:
        raise UsageError(f"{path} is not a result file: it has no format_version")
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version!r}, and this Arcweld reads version {FORMAT_VERSION}")
    try:
        return Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
