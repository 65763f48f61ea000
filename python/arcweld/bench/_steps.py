"""Measures a model's whole training step, by the wall clock and with one variant's model alive at a time."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arcweld.bench._accuracy import Judge
from arcweld.bench._call import storage_bytes
from arcweld.bench._clock import Clock
from arcweld.bench._measure import SEED, failed_row, timed_row
from arcweld.bench._results import CaseResult, Estimate, PassResult, Row, Settings, Timing
from arcweld.bench._suite import StepCase, StepSuite, Variant, Work

# The first makes the optimiser's state. The second is the first to hold all of the memory.
_WARM_UP_STEPS = 2
_CHECKED_TOKENS = 256


def _checked_gradients(case: StepCase, model: Any) -> Mapping[str, Tensor]:
    """On a batch so short that the float64 model has room for it."""
    tokens = case.tokens[:1, :_CHECKED_TOKENS]
    loss = model(input_ids=tokens, labels=tokens).loss
    gradients = torch.autograd.grad(loss, [model.get_parameter(path) for path in case.checked.values()])
    return {f"grad_{name}": gradient for name, gradient in zip(case.checked, gradients, strict=True)}


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class StepRunner:
    clock: Clock
    dtype: torch.dtype
    settings: Settings

    def run_case(
        self, suite: StepSuite, shape: Sequence[int], variants: Sequence[Variant], announce: Callable[[str], object]
    ) -> CaseResult:
        """Whatever the model raises ends up in a row."""
        result = PassResult(name="training step", work=Work(), rows=[])
        announce("computing the truth")
        torch.manual_seed(SEED)
        try:
            case = suite.case(*shape, dtype=self.dtype, device=self.clock.device)
            result.work, result.tokens = case.work, case.tokens.numel()
            judge = self._judge(case)
        except Exception as error:
            result.rows = [failed_row(variant, error, "the float64 model: ") for variant in variants]
        else:
            for variant in variants:
                announce(variant.name)
                _release_memory()
                try:
                    result.rows.append(self._row(variant, case, judge))
                except Exception as error:
                    result.rows.append(failed_row(variant, error))
        _release_memory()
        label = "×".join(map(str, shape))
        return CaseResult(suite=suite.name, dims=list(suite.dims), shape=list(shape), label=label, passes=[result])

    def _judge(self, case: StepCase) -> Judge:
        torch.manual_seed(SEED)
        model = case.make_model()
        plain = _checked_gradients(case, model)
        return Judge(_checked_gradients(case, case.in_float64(model)), plain, self.dtype)

    def _row(self, variant: Variant, case: StepCase, judge: Judge) -> Row:
        torch.manual_seed(SEED)
        model = case.make_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def differentiate() -> None:
            model(input_ids=case.tokens, labels=case.tokens).loss.backward()

        def step() -> None:
            differentiate()
            optimizer.step()
            optimizer.zero_grad()

        with variant.forward(model):
            # A kernel that tunes itself in its first call must meet the whole batch there, and not the check's.
            differentiate()
            optimizer.zero_grad()
            accuracy = judge.check(_checked_gradients(case, model), {})
            for _ in range(_WARM_UP_STEPS):
                step()
            held = sum(map(len, storage_bytes([*model.parameters(), *optimizer.state.values()])))
            peak = held + self.clock.peak_bytes(step)
            return timed_row(variant, self._time(step), peak, accuracy)

    def _time(self, step: Callable[[], None]) -> Timing:
        seconds: list[float] = []
        while len(seconds) < self.settings.least_repetitions or sum(seconds) < self.settings.budget_seconds:
            seconds.append(self.clock.wall_seconds(step))
        frequency = self.clock.frequency()
        return Timing(
            seconds=Estimate.of(seconds),
            floor_seconds=None,
            floor_ratio=None,
            method=Clock.method,
            calls_per_batch=1,
            flushed=False,
            synchronizes=False,
            megahertz=frequency.megahertz if frequency else None,
            power_capped=bool(frequency and frequency.power_capped),
        )
