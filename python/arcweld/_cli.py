"""The `arcweld` command."""

import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

import arcweld
from arcweld.bench import _compare, _demo, _hardware, _results, _run, _selection
from arcweld.bench._errors import UsageError
from arcweld.bench._files import check_writable
from arcweld.bench._printer import Printer, Section
from arcweld.bench._results import Report, Settings
from arcweld.bench._selection import AnySuite, Selection, all_variants
from arcweld.bench._step.suite import Training
from arcweld.bench._tables import report_sections

_EXIT_FAILED = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130

_FULL = Settings(budget_seconds=1.5, least_repetitions=4, turn_seconds=0.025)
_QUICK = Settings(budget_seconds=0.4, least_repetitions=4, turn_seconds=0.005)

app = typer.Typer(
    help="Fused kernels for training and serving language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")]
PlotFolder = Annotated[Path | None, typer.Option("--plot", metavar="DIR", help="Draw DIR/<suite>.png.")]


def _complain(message: str) -> None:
    typer.echo(f"arcweld: {message}", err=True)


def _positive(option: str, value: float | None, default: float) -> float:
    if value is not None and not 0 < value < math.inf:
        raise UsageError(f"{option} must be a positive number, got {value:g}")
    return default if value is None else value


def _plot(results: Report, folder: Path | None) -> None:
    if folder:
        from arcweld.bench._plots import write_plots  # matplotlib is slow to import.

        write_plots(results, folder)


def _measure(
    selection: Selection,
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
    printer: Printer,
    json_file: Path | None,
) -> Report:
    try:
        return _run.run(selection, _hardware.clock_for(device), dtype, settings, printer, json_file)
    except KeyboardInterrupt:
        _complain(f"interrupted; any finished cases are in {json_file}" if json_file else "interrupted")
        raise typer.Exit(_EXIT_INTERRUPTED) from None


def _exit_on_failures(results: Report) -> None:
    if failures := _run.failures(results):
        for failure in failures:
            _complain(failure)
        raise typer.Exit(_EXIT_FAILED)


def _describe_suite(suite: AnySuite, device: torch.device) -> Section:
    shapes = [",".join(map(str, shape)) for shape in _selection.default_shapes(suite, device)]
    notes = [f"--shape {','.join(suite.dims)}: {'  '.join(shapes)}"] if suite.dims else []
    return Section(suite.name, notes=[*notes, f"--variant: {', '.join(each.name for each in all_variants(suite))}"])


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help="Suites, families, Python files or a model's config.json. By default every built-in suite.",
        ),
    ] = None,
    list_suites: Annotated[bool, typer.Option("--list", help="List the suites, their shapes and variants.")] = False,
    shape: Annotated[list[str] | None, typer.Option(metavar="N,H,V", help="Sizes to run. Repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16 (default on a GPU), fp16 or fp32 (on the CPU).")] = None,
    variant: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    device: Device = None,
    lora: Annotated[int | None, typer.Option(metavar="RANK", min=1, help="A step trains LoRA adapters.")] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="A step checkpoints its layers.")] = False,
    cuda_graph: Annotated[bool, typer.Option("--cuda-graph", help="A step is replayed as one CUDA graph.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="The first shape only, and short timings.")] = False,
    warm: Annotated[bool, typer.Option("--warm", help="Leave the inputs in the cache.")] = False,
    max_autotune: Annotated[bool, typer.Option("--max-autotune", help="Let torch.compile autotune.")] = False,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help=f"For each row; peers get half. [{_FULL.budget_seconds}]")
    ] = None,
    min_reps: Annotated[
        int | None, typer.Option(metavar="COUNT", help=f"Least timed turns for each row. [{_FULL.least_repetitions}]")
    ] = None,
    turn: Annotated[
        float | None, typer.Option(metavar="SECONDS", help=f"How long a variant runs at a time. [{_FULL.turn_seconds}]")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the results.")] = None,
    markdown: Markdown = False,
    plot: PlotFolder = None,
) -> None:
    """Time and check kernels beside their floor and their peers."""
    chosen_device = _hardware.choose_device(device)
    chosen_dtype = _selection.choose_dtype(dtype, chosen_device)
    training = Training(lora_rank=lora, checkpointing=checkpointing, cuda_graph=cuda_graph)
    found = _selection.with_training(_selection.find_suites(suites or []), training)
    printer = Printer(markdown=markdown)
    if list_suites:
        printer.show(*(_describe_suite(suite, chosen_device) for suite in found))
        return
    defaults = _QUICK if quick else _FULL
    settings = Settings(
        budget_seconds=_positive("--budget", budget, defaults.budget_seconds),
        least_repetitions=int(_positive("--min-reps", min_reps, defaults.least_repetitions)),
        turn_seconds=_positive("--turn", turn, defaults.turn_seconds),
        warm_cache=warm,
        max_autotune=max_autotune,
    )
    selection = _selection.select(found, shape or [], variant or [], chosen_device, quick=quick)
    check_writable(json_file, plot)
    results = _measure(selection, chosen_device, chosen_dtype, settings, printer, json_file)
    _plot(results, plot)
    _exit_on_failures(results)


@app.command()
def demo(device: Device = None) -> None:
    """Briefly time a training step, plain beside patched, and the head."""
    chosen = _hardware.choose_device(device)
    printer = Printer(markdown=False)
    results = _measure(_demo.select(chosen), chosen, _selection.choose_dtype(None, chosen), _QUICK, printer, None)
    printer.show(*map(Section, _demo.conclusions(results)))
    _exit_on_failures(results)


@app.command()
def report(file: Path, markdown: Markdown = False, plot: PlotFolder = None) -> None:
    """Print or plot a saved result file."""
    runs = [_results.load(file)] if plot else _results.load_runs(file)
    check_writable(None, plot)
    Printer(markdown=markdown).show(*(section for run in runs for section in report_sections(run)))
    _plot(runs[0], plot)


@app.command()
def compare(
    old: Path,
    new: Path,
    threshold: Annotated[float, typer.Option(metavar="PERCENT", help="Ignore smaller changes.")] = 3.0,
    fail_on_regression: Annotated[bool, typer.Option("--fail-on-regression", help="Exit with 1 on one.")] = False,
    markdown: Markdown = False,
) -> None:
    """Show the changes between two result files that are beyond noise."""
    if not 0 <= threshold < math.inf:
        raise UsageError(f"--threshold must be 0 or more, got {threshold:g}")
    before, after = _results.load(old), _results.load(new)
    comparison = _compare.compare(before, after, threshold / 100)
    for warning in _compare.warnings(before, after):
        _complain(f"warning: {warning}")
    Printer(markdown=markdown).show(*comparison.sections)
    if fail_on_regression and comparison.regressions:
        raise typer.Exit(_EXIT_FAILED)


@app.command()
def info() -> None:
    """Print the build, the devices and the back end that each gets."""
    build = arcweld.build_info()
    cuda = f"{build.cuda_version}, for {build.cuda_architectures}" if build.cuda_version else "not in this build"
    lines = {"arcweld": build.version, "compiler": build.compiler, "CUDA": cuda, "CPU vectors": build.cpu_vectors}
    lines["PyTorch"] = torch.__version__
    for device in _hardware.devices():
        hardware = _hardware.describe(device)
        backend = f"{hardware.backend} back end" if hardware.backend else "this build can't run on it"
        lines[str(device)] = f"{_hardware.summary(hardware)}: {backend}"
    for name, value in lines.items():
        typer.echo(f"{name:<12} {value}")


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=arguments, prog_name="arcweld")
    except UsageError as error:
        _complain(str(error))
        raise SystemExit(_EXIT_USAGE) from None
