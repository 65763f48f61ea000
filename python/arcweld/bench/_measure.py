"""Measures one case: every variant, forward and forward + backward."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from arcweld.bench._accuracy import Judge, fault
from arcweld.bench._batch import Batch, InputPool
from arcweld.bench._call import Call, InputSet
from arcweld.bench._ceilings import same_bytes_floor
from arcweld.bench._clock import Clock
from arcweld.bench._errors import one_line
from arcweld.bench._metrics import byte_seconds, flop_seconds
from arcweld.bench._peers import MAX_AUTOTUNE
from arcweld.bench._results import Accuracy, CaseResult, Ceilings, Estimate, PassResult, Row, Settings, Status, Timing
from arcweld.bench._schedule import Contest, interleave, warm_up
from arcweld.bench._suite import REFERENCE, Case, Suite, Variant, Work

SEED = 0
_PEER_BUDGET_SHARE = 0.5


def compile_mode(variant: Variant, settings: Settings) -> str | None:
    if isinstance(variant.compile, str):
        return variant.compile
    return MAX_AUTOTUNE if settings.max_autotune else None


def failed_row(variant: Variant, error: Exception, context: str = "") -> Row:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    status: Status = "out of memory" if out_of_memory else "error"
    return Row(variant=variant.name, peer=variant.peer, status=status, reason=context + one_line(error))


def timed_row(variant: Variant, timing: Timing, peak_bytes: int | None, accuracy: dict[str, Accuracy]) -> Row:
    reason = fault(accuracy)
    return Row(
        variant=variant.name,
        peer=variant.peer,
        status="wrong" if reason else "ok",
        reason=reason,
        timing=timing,
        peak_bytes=peak_bytes,
        accuracy=accuracy,
    )


def _timing(contest: Contest) -> Timing:
    batch, samples = contest.batch, contest.samples
    frequencies = samples.frequencies
    return Timing(
        seconds=Estimate.of(samples.steady(samples.seconds)),
        floor_seconds=Estimate.of(samples.steady(samples.floor_seconds)) if samples.ratios else None,
        floor_ratio=Estimate.of(samples.ratios) if samples.ratios else None,
        method=batch.method,
        calls_per_batch=batch.calls,
        flushed=batch.flushes,
        synchronizes=batch.synchronizes,
        megahertz=statistics.median_low(each.megahertz for each in frequencies) if frequencies else None,
        power_capped=samples.power_capped,
    )


def _reference_results(suite: Suite, inputs: InputSet) -> Mapping[str, Tensor]:
    call = Call(Variant(REFERENCE, suite.reference), inputs)
    call()
    return call.results(suite.outputs)


@dataclasses.dataclass(frozen=True)
class Runner:
    clock: Clock
    dtype: torch.dtype
    settings: Settings
    ceilings: Ceilings

    def run_case(
        self, suite: Suite, shape: Sequence[int], variants: Sequence[Variant], announce: Callable[[str], object]
    ) -> CaseResult:
        """Whatever the suite's code raises ends up in a row."""
        label = "×".join(map(str, shape))
        # Past its limit of recompilations, torch.compile would silently run eagerly.
        torch.compiler.reset()
        torch.manual_seed(SEED)
        with ExitStack() as stack:
            try:
                stack.enter_context(suite.context())
                case = suite.case(*shape, dtype=self.dtype, device=self.clock.device)
                label = case.label or label
            except Exception as error:
                rows = [failed_row(variant, error, "making the case: ") for variant in variants]
                passes = [PassResult(name="forward", work=Work(), rows=rows)]
            else:
                variants = [self._compiled(variant) for variant in variants]
                passes = [PassResult(name="forward", work=case.forward, rows=[])]
                if case.forward_backward and any(variant.backward for variant in variants):
                    passes.append(PassResult(name="forward + backward", work=case.forward_backward, rows=[]))
                for result in passes:
                    _Pass(self, suite, case, result).run(variants, announce)
        return CaseResult(suite=suite.name, dims=list(suite.dims), shape=list(shape), label=label, passes=passes)

    def _compiled(self, variant: Variant) -> Variant:
        if not variant.compile:
            return variant
        mode = compile_mode(variant, self.settings)
        return dataclasses.replace(variant, forward=torch.compile(variant.forward, mode=mode, dynamic=False))


class _Pass:
    """Fills in one pass's result. A variant that raises at any stage drops out, and the others go on."""

    def __init__(self, runner: Runner, suite: Suite, case: Case, result: PassResult) -> None:
        self._runner = runner
        self._suite = suite
        self._case = case
        self._result = result
        self._backward = result.name != "forward"
        self._pool = InputPool(InputSet.of(case, backward=self._backward), result.work)
        self._rows: dict[str, Row] = {}

    def run(self, variants: Sequence[Variant], announce: Callable[[str], object]) -> None:
        variants = [variant for variant in variants if variant.backward or not self._backward]
        announce(f"{self._result.name}: computing the truth")
        try:
            judge = self._judge()
        except Exception as error:
            self._result.rows = [failed_row(variant, error, "the float64 reference: ") for variant in variants]
            return

        batches = {}
        for variant in variants:
            announce(f"{self._result.name}: preparing {variant.name}")
            with self._marking_failure(variant):
                batches[variant.name] = self._batch(variant, self._pool)
        announce(f"{self._result.name}: timing")
        contests = self._time(self._survivors(variants), batches)
        for variant in self._survivors(variants):
            with self._marking_failure(variant):
                self._rows[variant.name] = self._row(variant, contests[variant.name], judge)
        self._result.rows = [self._rows[variant.name] for variant in variants]

    @contextmanager
    def _marking_failure(self, variant: Variant) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._rows[variant.name] = failed_row(variant, error)

    def _survivors(self, variants: Sequence[Variant]) -> list[Variant]:
        return [variant for variant in variants if variant.name not in self._rows]

    def _batch(self, variant: Variant, pool: InputPool) -> Batch:
        return Batch(variant, pool, self._runner.clock, warm=self._runner.settings.warm_cache)

    def _judge(self) -> Judge:
        inputs = self._pool.original
        truth = _reference_results(self._suite, inputs.in_float64())
        if not truth and self._suite.outputs:
            raise ValueError(f"expected it to return {', '.join(self._suite.outputs)}, got nothing")
        if unknown := self._case.max_abs_error.keys() - truth.keys() - {f"grad_{name}" for name in inputs.inputs}:
            raise ValueError(f"it returns no {', '.join(sorted(unknown))}, which max_abs_error names")
        plain = None
        with suppress(Exception):  # The reference's own row shows why.
            plain = _reference_results(self._suite, inputs.copy())
        return Judge(truth, plain, self._runner.dtype)

    def _floor(self) -> Batch | None:
        runner, work = self._runner, self._result.work
        if self._suite.floor is None and flop_seconds(work, runner.ceilings) > byte_seconds(work, runner.ceilings):
            return None
        try:
            if variant := self._suite.floor:
                backward = self._backward and self._suite.floor_runs_backward
                pool = InputPool(InputSet.of(self._case, backward=backward), work if backward else self._case.forward)
            else:
                variant, inputs = same_bytes_floor(work, runner.clock.device)
                pool = InputPool(inputs, work)
            floor = self._batch(variant, pool)
            warm_up(floor, runner.settings.turn_seconds)
        except Exception as error:
            self._result.floor_failure = one_line(error)
            return None
        self._result.floor = variant.name
        return floor

    def _time(self, variants: Sequence[Variant], batches: Mapping[str, Batch]) -> dict[str, Contest]:
        settings = self._runner.settings
        floor = self._floor() if variants else None
        contests, bout_counts = {}, {}
        for variant in variants:
            with self._marking_failure(variant):
                batches[variant.name].calibrate()
                contest = Contest(batches[variant.name], floor, self._runner.clock, settings.turn_seconds)
                budget = settings.budget_seconds * (_PEER_BUDGET_SHARE if variant.peer else 1)
                contests[variant.name] = contest
                bout_counts[variant.name] = contest.bout_count(budget, settings.least_repetitions)
        by_name = {variant.name: variant for variant in variants}

        def run_bouts() -> None:
            for name in interleave(bout_counts):
                if name not in self._rows:
                    with self._marking_failure(by_name[name]):
                        contests[name].run_bout()

        run_bouts()
        if any(contest.samples.power_capped for contest in contests.values()):
            run_bouts()  # So that each third of the default budget spans one swing of the clock.
        return contests

    def _row(self, variant: Variant, contest: Contest, judge: Judge) -> Row:
        results = contest.batch.results(self._suite.outputs)
        accuracy = judge.check(results, {} if variant.peer else self._case.max_abs_error)
        return timed_row(variant, _timing(contest), contest.batch.peak_bytes, accuracy)
