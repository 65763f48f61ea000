"""What a suite file declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class Work:
    """The least that any implementation must do: bytes read and written, each once, and floating-point operations."""

    read: int = 0
    written: int = 0
    flops: int = 0

    def __post_init__(self) -> None:
        if min(self.read, self.written, self.flops) < 0:
            raise ValueError(f"bytes and FLOPs can't be negative, got {self}")


@dataclass(frozen=True, kw_only=True)
class Case:
    """One problem. The runner seeds PyTorch's generators before it asks a suite for one.

    Attributes:
        inputs: Every variant's keyword arguments. Tensors that require grad have their gradients checked.
        forward: The least work of the forward pass.
        forward_backward: The least work of both passes together. Without it only the forward pass is run.
        upstream: The output's gradient, or one for each output, with None for those that get none.
        max_abs_error: Further limits, by result name, on the largest absolute error. Peers are not held to them.
        label: The case's name in reports. By default it is the shape.
    """

    inputs: Mapping[str, Any]
    forward: Work
    forward_backward: Work | None = None
    upstream: Tensor | Sequence[Tensor | None] | None = None
    max_abs_error: Mapping[str, float] = field(default_factory=dict)
    label: str | None = None

    def __post_init__(self) -> None:
        if (self.forward_backward is None) != (self.upstream is None):
            raise ValueError("a case needs both forward_backward and upstream, or neither")


def _autograd_backward(outputs: Sequence[Tensor], upstream: Sequence[Tensor | None], /, **arguments: Any) -> None:
    leaves = [value for value in arguments.values() if isinstance(value, Tensor) and value.requires_grad]
    roots = [output for output, gradient in zip(outputs, upstream, strict=True) if gradient is not None]
    seeds = [gradient for gradient in upstream if gradient is not None]
    # Tensor.backward would copy any gradient that something else still refers to, inside the timed region.
    for leaf, gradient in zip(leaves, torch.autograd.grad(roots, leaves, seeds, allow_unused=True), strict=True):
        leaf.grad = gradient


@dataclass(frozen=True)
class Variant:
    """One implementation. Only `forward` and `backward` are timed.

    Attributes:
        name: Its name in reports and for `--variant`.
        forward: `forward(**arguments)` returns the output, or a tuple of outputs.
        backward: `backward(outputs, upstream, **arguments)` leaves the gradients in the inputs' `.grad`. The default
            uses autograd. None means that the variant is forward only.
        prepare: `prepare(**inputs)` returns arguments to replace (another layout) or to add (buffers).
        reset: `reset(**arguments)` runs before every call. The runner itself restores inputs and clears `.grad`.
        postprocess: Maps the results by name (each output, and `grad_<input>`) to the reference's form.
        compile: Run `forward` through `torch.compile`, afresh for each case.
        peer: Somebody else's code. Its wrong result or exception is marked, and doesn't fail the run.
        requires: A `module` or `module:attribute` without which the variant is left out.
        devices: The device types that it runs on.
    """

    name: str
    forward: Callable[..., Any]
    _: KW_ONLY
    backward: Callable[..., object] | None = _autograd_backward
    prepare: Callable[..., Mapping[str, Any]] | None = None
    reset: Callable[..., object] | None = None
    postprocess: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None
    compile: bool = False
    peer: bool = False
    requires: str | None = None
    devices: Sequence[str] = ("cpu", "cuda")


@dataclass(frozen=True)
class Suite:
    """Cases × variants. `arcweld bench` runs every suite that a file defines at its top level.

    Attributes:
        name: Its name on the command line and in results.
        dims: The names of a shape's sizes, in `--shape` order.
        shapes: The default shapes. `--quick` takes the first.
        case: `case(*shape, dtype=..., device=...)` makes a `Case`.
        reference: Plain PyTorch that computes in its inputs' dtype. In float64 it gives the truth. In the case's
            dtype it sets the tolerance, and is timed as the variant "reference".
        variants: The other implementations.
        cpu_shapes: The default shapes on the CPU, where `shapes` are too large for it.
        outputs: The names of what `forward` returns.
        floor: What each variant is timed beside and divided by. Its results aren't checked. For a case that is bound
            by memory, the default is a trivial kernel that moves the same bytes.
        floor_runs_backward: Beside forward + backward, `floor` runs its backward pass too.
    """

    name: str
    _: KW_ONLY
    dims: Sequence[str]
    shapes: Sequence[Sequence[int]]
    case: Callable[..., Case]
    reference: Callable[..., Any]
    variants: Sequence[Variant]
    cpu_shapes: Sequence[Sequence[int]] = ()
    outputs: Sequence[str] = ("output",)
    floor: Variant | None = None
    floor_runs_backward: bool = False

    def __post_init__(self) -> None:
        if not self.name.replace("-", "_").isidentifier():
            raise ValueError(f"a suite's name is a word of letters, digits, '_' and '-', got {self.name!r}")
        names = [REFERENCE, *(variant.name for variant in self.variants)]
        if len(set(names)) < len(names):
            raise ValueError(f"{self.name}: variants need distinct names, got {', '.join(names)}")
        if not self.shapes:
            raise ValueError(f"{self.name}: expected at least one shape")
        for shape in (*self.shapes, *self.cpu_shapes):
            if len(shape) != len(self.dims):
                raise ValueError(f"{self.name}: expected shapes of the form {','.join(self.dims)}, got {shape}")


@dataclass(frozen=True, kw_only=True)
class StepCase:
    """One training step of a causal LM.

    Attributes:
        make_model: Makes the model anew. The runner seeds PyTorch first, so that the weights are the same each time.
        in_float64: Turns that model into the one that gives the truth.
        tokens: `[B, S]`: the inputs and the labels.
        work: The least work of a step.
        checked: The parameters whose gradients are checked, by their names in reports.
    """

    make_model: Callable[[], Any]
    in_float64: Callable[[Any], Any]
    tokens: Tensor
    work: Work
    checked: Mapping[str, str]


@dataclass(frozen=True)
class StepSuite:
    """A `Suite` whose `case` makes a `StepCase`. A variant's `forward(model)` is the context that the steps run in."""

    name: str
    _: KW_ONLY
    dims: Sequence[str]
    shapes: Sequence[Sequence[int]]
    cpu_shapes: Sequence[Sequence[int]]
    case: Callable[..., StepCase]
    variants: Sequence[Variant]


AnySuite = Suite | StepSuite


def all_variants(suite: AnySuite) -> list[Variant]:
    if isinstance(suite, StepSuite):
        return list(suite.variants)
    return [*suite.variants, Variant(REFERENCE, suite.reference, peer=True)]
