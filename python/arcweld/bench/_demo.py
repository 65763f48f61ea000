"""What `arcweld demo` runs: a training step, plain beside patched, and the head."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from arcweld.bench import _selection
from arcweld.bench._results import Report
from arcweld.bench._selection import Selection
from arcweld.bench._step.suite import StepSuite
from arcweld.bench._suites.head import linear_logp
from arcweld.bench._suites.step import QWEN3_1_7B, VOCAB, qwen3_step

_STEP_VARIANTS = ("arcweld", "plain")
_HEAD_VARIANTS = ("arcweld-keep", "eager")
# Qwen3-1.7B's plain step peaks at 48 GiB.
_LARGE_CARD = 60 * 2**30
_NARROW = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 2}


def _step(device: torch.device) -> StepSuite:
    """As much of Qwen3-1.7B as the device trains in a few seconds."""
    step = replace(qwen3_step, variants=[each for each in qwen3_step.variants if each.name in _STEP_VARIANTS])
    if device.type == "cpu":
        return replace(step, model_name="narrow_qwen3", config=QWEN3_1_7B | _NARROW, cpu_shapes=[(1, 256, 2, 8192)])
    is_large = torch.cuda.get_device_properties(device).total_memory >= _LARGE_CARD
    return step if is_large else replace(step, shapes=[(1, 2048, 8, VOCAB)])


def select(device: torch.device) -> Selection:
    variants = [*_STEP_VARIANTS, *_HEAD_VARIANTS, *(["compile"] if device.type == "cuda" else [])]
    return _selection.select([_step(device), linear_logp], [], variants, device, quick=True)


def conclusions(report: Report) -> Iterator[str]:
    """Nothing unless both steps gave a right result."""
    for case in (case for case in report.cases if case.passes[0].name == "training step"):
        rows = {row.variant: row for row in case.passes[0].rows if row.status == "ok"}
        ours, plain = map(rows.get, _STEP_VARIANTS)
        if ours and plain and ours.timing and plain.timing:
            speed = plain.timing.seconds.median / ours.timing.seconds.median
            line = f"After `apply`, the training step runs at {speed:.2f} times the plain model's speed"
            share = ours.peak_bytes / plain.peak_bytes if ours.peak_bytes and plain.peak_bytes else None
            yield f"{line}, in {share:.0%} of its memory." if share else f"{line}."
            if report.hardware.backend != "hopper":
                yield "Arcweld is tuned for Hopper GPUs, and its dense layers are fused only there."
