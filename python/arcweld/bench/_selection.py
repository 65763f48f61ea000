"""Turns the command line's names and shapes into the cases and variants to run."""

import importlib
import pkgutil
import re
import runpy
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from arcweld.bench import _suites
from arcweld.bench._errors import UsageError, one_line
from arcweld.bench._step.suite import StepSuite, Training, load_config
from arcweld.bench._suite import REFERENCE, Suite, Variant

AnySuite = Suite | StepSuite

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Job:
    suite: AnySuite
    shape: tuple[int, ...]
    variants: Sequence[Variant]


@dataclass
class Selection:
    jobs: list[Job] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def all_variants(suite: AnySuite) -> list[Variant]:
    if isinstance(suite, StepSuite):
        return list(suite.variants)
    return [*suite.variants, Variant(REFERENCE, suite.reference, peer=True)]


def requirements(suite: AnySuite, variant: Variant) -> list[str]:
    shared = suite.requirements if isinstance(suite, StepSuite) else []
    return [*shared, variant.requires] if variant.requires else shared


def _suites_among(values: Iterable[object]) -> list[AnySuite]:
    return [value for value in values if isinstance(value, AnySuite)]


def _families() -> dict[str, list[AnySuite]]:
    names = [module.name for module in pkgutil.iter_modules(_suites.__path__)]
    modules = {name: importlib.import_module(f"{_suites.__name__}.{name}") for name in names}
    return {name: _suites_among(vars(module).values()) for name, module in modules.items()}


def _load_file(path: Path) -> list[AnySuite]:
    if path.suffix == ".json":
        return [load_config(path)]
    if not path.is_file():
        raise UsageError(f"no suite file {path}")
    # As for a script, the modules beside it can be imported.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        suites = _suites_among(runpy.run_path(str(path), run_name=f"arcweld_suite_{path.stem}").values())
    except Exception as error:
        raise UsageError(f"can't load {path}: {one_line(error)}") from error
    if not suites:
        raise UsageError(f"{path} defines no arcweld.bench.Suite at its top level")
    return suites


def find_suites(names: Sequence[str]) -> list[AnySuite]:
    """Each name is a suite, a family, a Python file or a model's config. No names mean every built-in suite."""
    families = _families()
    built_in = [suite for family in families.values() for suite in family]
    known = families | {suite.name: [suite] for suite in built_in}
    found: dict[str, AnySuite] = {}
    for name in dict.fromkeys(names):
        if not name.endswith((".py", ".json")) and name not in known:
            expected = f"a .py file, a model's config.json or one of {', '.join(sorted(known))}"
            raise UsageError(f"unknown suite {name!r}: expected {expected}")
        for suite in known.get(name) or _load_file(Path(name)):
            if found.setdefault(suite.name, suite) is not suite:
                raise UsageError(f"two suites are named {suite.name}")
    return list(found.values()) or built_in


def with_training(suites: Sequence[AnySuite], training: Training) -> list[AnySuite]:
    """Adds `training` to each step's own. Suites that become the same are joined."""
    if training == Training():
        return list(suites)
    joined: dict[str, StepSuite] = {}
    for suite in suites:
        if not isinstance(suite, StepSuite):
            raise UsageError(f"--lora, --checkpointing and --cuda-graph are for steps, and {suite.name} isn't one")
        changed = replace(suite, training=suite.training | training)
        first = joined.get(changed.name, changed)
        joined[changed.name] = replace(first, shapes=list(dict.fromkeys([*first.shapes, *changed.shapes])))
    return list(joined.values())


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    for short_name, dtype in _DTYPES.items():
        if name in (short_name, dtype_name(dtype)):
            return dtype
    raise UsageError(f"unknown dtype {name!r}: expected one of {', '.join(_DTYPES)}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_shape(text: str, suite: AnySuite) -> tuple[int, ...]:
    sizes = [size.strip() for size in re.split("[,x×]", text)]
    if isinstance(suite, StepSuite) and len(sizes) >= 2:  # After B and S, the model's sizes are optional.
        sizes += map(str, suite.shapes[0][len(sizes) :])
    # A dimension such as a skew may be 0 if it is so in one of the suite's own shapes.
    zeros = {index for shape in suite.shapes for index, size in enumerate(shape) if size == 0}
    patterns = ("[1-9][0-9]{0,17}" + ("|0" if index in zeros else "") for index in range(len(sizes)))
    if len(sizes) != len(suite.dims) or not all(map(re.fullmatch, patterns, sizes)):
        expected = f"{','.join(suite.dims)} as positive integers" if suite.dims else "none"
        raise UsageError(f"bad shape {text!r}: {suite.name} takes {expected}")
    return tuple(map(int, sizes))


def default_shapes(suite: AnySuite, device: torch.device) -> list[tuple[int, ...]]:
    return [tuple(shape) for shape in (suite.cpu_shapes if device.type == "cpu" and suite.cpu_shapes else suite.shapes)]


def _obstacle(suite: AnySuite, variant: Variant, device: torch.device, *, in_a_hurry: bool) -> str | None:
    if device.type not in variant.devices:
        return f"runs only on {', '.join(variant.devices)}"
    if isinstance(suite, StepSuite) and suite.training.cuda_graph and device.type != "cuda":
        return "needs a GPU for its CUDA graph"
    if variant.compile and in_a_hurry and device.type == "cpu":
        return "is slow to build on the CPU; drop --quick or name it with --variant"
    for requirement in requirements(suite, variant):
        try:
            pkgutil.resolve_name(requirement)
        except ModuleNotFoundError as error:
            return f"needs {error.name}, which isn't installed"
        except Exception as error:  # Another version, or a broken installation, can raise anything.
            is_absent = isinstance(error, AttributeError) and requirement.endswith(f":{error.name}")
            return f"needs {requirement}" + ("" if is_absent else f" ({one_line(error)})")
    return None


def select(
    suites: Sequence[AnySuite],
    shapes: Sequence[str],
    variant_names: Sequence[str],
    device: torch.device,
    *,
    quick: bool,
) -> Selection:
    known = dict.fromkeys(variant.name for suite in suites for variant in all_variants(suite))
    for name in variant_names:
        if name not in known:
            raise UsageError(f"unknown variant {name!r}: expected one of {', '.join(known)}")
    selection = Selection()
    for suite in suites:
        chosen = [parse_shape(text, suite) for text in shapes] or default_shapes(suite, device)[: 1 if quick else None]
        variants = []
        for variant in all_variants(suite):
            if variant_names and variant.name not in variant_names:
                continue
            if obstacle := _obstacle(suite, variant, device, in_a_hurry=quick and not variant_names):
                selection.left_out.append(f"{suite.name}: {variant.name} {obstacle}")
            else:
                variants.append(variant)
        if variants:
            selection.jobs += [Job(suite, shape, variants) for shape in dict.fromkeys(chosen)]
    if not selection.jobs:
        raise UsageError(f"nothing to run: {'; '.join(selection.left_out)}")
    return selection
