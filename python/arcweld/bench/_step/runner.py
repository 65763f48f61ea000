"""Measures a model's whole training step, by the wall clock and with one model alive at a time."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from arcweld.bench._accuracy import Judge
from arcweld.bench._call import storage_bytes
from arcweld.bench._clock import Action, Clock
from arcweld.bench._errors import one_line
from arcweld.bench._measure import SEED, compile_mode, failed_row, timed_row
from arcweld.bench._results import CaseResult, Estimate, PassResult, Row, Settings, Timing
from arcweld.bench._step import floor, fp8, graphs
from arcweld.bench._step.census import Product, take_census
from arcweld.bench._step.delta_nets import with_packages, without_packages
from arcweld.bench._step.kernels import seconds_by_kind
from arcweld.bench._step.suite import StepSuite
from arcweld.bench._step.variants import loss_of
from arcweld.bench._suite import Variant, Work

_CHECKED_TOKENS = 256
_IGNORED = -100


def _checked_parameters(model: Any) -> dict[str, Tensor]:
    """The first trained matrix and the last trained parameter, between the embedding and the head."""
    modules = [module for module in model.base_model.modules() if not isinstance(module, torch.nn.Embedding)]
    trained = [each for module in modules for each in module.parameters(recurse=False) if each.requires_grad]
    # A delta net starts with one number for each head, whose error is too noisy to compare.
    return {"grad_first": next(each for each in trained if each.ndim > 1), "grad_last": trained[-1]}


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class StepRunner:
    """Runs one case. Whatever a model raises ends up in a row."""

    def __init__(
        self, suite: StepSuite, shape: Sequence[int], clock: Clock, dtype: torch.dtype, settings: Settings
    ) -> None:
        self._suite = suite
        self._shape = shape
        self._clock = clock
        self._dtype = dtype
        self._settings = settings
        self._result = PassResult(name="training step", work=Work(), tokens=shape[0] * shape[1], rows=[])
        self._floor_seconds: Estimate | None = None

    def run(self, variants: Sequence[Variant], announce: Callable[[str], object]) -> CaseResult:
        result = self._result
        announce("computing the truth")
        try:
            judge = self._judge()
        except Exception as error:
            result.rows = [failed_row(variant, error, "the float64 model: ") for variant in variants]
        else:
            announce("the floor")
            try:
                self._time_floor()
            except Exception as error:
                result.floor_failure = one_line(error)
            for variant in variants:
                announce(variant.name)
                try:
                    result.rows.append(self._row(variant, judge))
                except Exception as error:
                    result.rows.append(failed_row(variant, error))
        _release_memory()
        suite, shape = self._suite, list(self._shape)
        label = "×".join(map(str, shape))
        return CaseResult(suite=suite.name, dims=list(suite.dims), shape=shape, label=label, passes=[result])

    def _bare_model(self) -> Any:
        _release_memory()
        torch.manual_seed(SEED)
        return self._suite.make_model(self._shape, self._dtype, self._clock.device)

    def _model_and_tokens(self) -> tuple[Any, Tensor]:
        """The same at each call."""
        model = self._bare_model()
        tokens = torch.randint(model.config.vocab_size, tuple(self._shape[:2]), device=self._clock.device)
        self._suite.training.prepare(model)
        return model, tokens

    def _judge(self) -> Judge | None:
        """On a batch so short that the float64 model has room for it. With LoRA, its weights alone may not fit."""
        model, tokens = self._model_and_tokens()
        tokens = tokens[:1, :_CHECKED_TOKENS]
        if model.config._attn_implementation == "flex_attention":
            model.set_attn_implementation("eager")  # It has no float64, and a second shape would make it dynamic.

        def gradients(dtype: torch.dtype) -> Mapping[str, Tensor]:
            with without_packages(model):
                with self._suite.training.precision(dtype, self._clock.device):
                    loss = loss_of(model)(tokens, tokens)
                checked = _checked_parameters(model)
                return dict(zip(checked, torch.autograd.grad(loss, list(checked.values())), strict=True))

        with fp8.emulated(model) if self._suite.training.fp8 else nullcontext():
            plain = gradients(self._dtype)
        model.set_experts_implementation("eager")  # PyTorch's grouped product has no float64.
        try:
            model.double()
            return Judge(gradients(torch.float64), plain, self._dtype)
        except torch.OutOfMemoryError:
            return None

    def _time_floor(self) -> None:
        model, training = self._bare_model(), self._suite.training
        with without_packages(model):
            parts = take_census(model, self._shape[0], self._shape[1], trained=not training.lora_rank)
        self._result.work = Work(flops=sum(part.flops for part in parts))
        in_fp8 = {part for part in parts if training.fp8 and isinstance(part, Product) and not part.is_head}
        training.prepare(model)
        step = floor.floor_step(parts, training.optimizer(model), self._dtype, self._clock.device, in_fp8)
        step()
        timed = self._as_timed(step)
        self._floor_seconds = self._time(timed)
        self._result.floor = floor.NAME
        self._result.floor_kernel_seconds = seconds_by_kind(self._clock.kernel_times(timed))

    def _row(self, variant: Variant, judge: Judge | None) -> Row:
        model, tokens = self._model_and_tokens()
        training = self._suite.training
        optimizer, checked = training.optimizer(model), _checked_parameters(model)
        # The model is causal, so with these labels the whole batch has the short one's gradients. The check thus
        # runs the kernels that are timed, and nothing compiles or tunes itself for a second shape.
        few_labels = torch.full_like(tokens, _IGNORED)
        few_labels[0, :_CHECKED_TOKENS] = tokens[0, :_CHECKED_TOKENS]
        options = {"mode": compile_mode(variant, self._settings)} if variant.compile else {}
        packages = with_packages(model) if variant.peer else without_packages(model)
        masks = graphs.fixed_masks(model) if training.cuda_graph else nullcontext()

        with packages as note, masks, variant.forward(model, **options) as compute_loss:

            def differentiate(labels: Tensor) -> None:
                with training.precision(self._dtype, self._clock.device):
                    loss = compute_loss(tokens, labels)
                loss.backward()

            def update() -> None:
                optimizer.step()
                optimizer.zero_grad()

            def step() -> None:
                differentiate(tokens)
                update()

            differentiate(few_labels)
            gradients = {name: each.grad for name, each in checked.items() if each.grad is not None}
            accuracy = judge.check(gradients, {}) if judge else {}
            del gradients
            update()  # It makes the optimiser's state, so the next step is the first to hold all of the memory.
            held = sum(map(len, storage_bytes([*model.parameters(), *optimizer.state.values()])))
            peak = held + self._clock.peak_bytes(step)
            timed = self._as_timed(step)
            row = timed_row(variant, self._timing(timed), peak, accuracy)
            row.reason = "; ".join(filter(None, (row.reason, note))) or None
            row.kernel_seconds = seconds_by_kind(self._clock.kernel_times(timed))
            return row

    def _as_timed(self, step: Action) -> Action:
        """The caller keeps `step`, whose tensors a graph reads."""
        return graphs.captured(step, self._clock) if self._suite.training.cuda_graph else step

    def _time(self, step: Action) -> Estimate:
        seconds: list[float] = []
        while len(seconds) < self._settings.least_repetitions or sum(seconds) < self._settings.budget_seconds:
            seconds.append(self._clock.wall_seconds(step))
        return Estimate.of(seconds)

    def _timing(self, step: Action) -> Timing:
        seconds, floor_seconds = self._time(step), self._floor_seconds
        frequency = self._clock.frequency()
        return Timing(
            seconds=seconds,
            floor_seconds=floor_seconds,
            floor_ratio=seconds.over(floor_seconds) if floor_seconds else None,
            method=Clock.method,
            calls_per_batch=1,
            flushed=False,
            synchronizes=False,
            megahertz=frequency.megahertz if frequency else None,
            power_capped=bool(frequency and frequency.power_capped),
        )
