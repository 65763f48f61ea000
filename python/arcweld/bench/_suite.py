"""What a suite file declares."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import Annotated, Any, SupportsFloat

import torch
from pydantic import BeforeValidator
from torch import Tensor

REFERENCE = "reference"


def fits_a_name(character: str) -> bool:
    """A suite's name is also that of its plot's file."""
    return character.isalpha() or character.isdecimal() or character in "_-"


def _check_text(what: str, value: object) -> None:
    """The result file couldn't hold anything else, and that would show only after the measurements."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, got {value!r}")
    if re.search(r"[\ud800-\udfff]", value):
        raise ValueError(f"{what} must be valid Unicode, got {value!r}")


def _count(value: object) -> int:
    if not isinstance(value, SupportsFloat) or not 0 <= float(value) < math.inf:
        raise ValueError(f"bytes and FLOPs must be finite numbers and not negative, got {value!r}")
    return value if isinstance(value, int) else round(float(value))


_Count = Annotated[int, BeforeValidator(_count)]


@dataclass(frozen=True, kw_only=True)
class Work:
    """The least that any implementation must do: bytes read and written, each once, and floating-point operations.

    Fractions, such as those of 4-bit values, are rounded.
    """

    read: _Count = 0
    written: _Count = 0
    flops: _Count = 0

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, _count(getattr(self, each.name)))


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
        if not isinstance(self.forward, Work) or not isinstance(self.forward_backward, Work | None):
            raise TypeError("a case's forward must be a Work, and its forward_backward a Work or None")
        if not all(isinstance(limit, SupportsFloat) and float(limit) >= 0 for limit in self.max_abs_error.values()):
            raise ValueError(f"max_abs_error's limits must be numbers and not negative, got {self.max_abs_error}")
        if self.label is not None:
            _check_text("a case's label", self.label)


def autograd_backward(outputs: Sequence[Tensor], upstream: Sequence[Tensor | None], /, **arguments: Any) -> None:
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
        compile: Run `forward` through `torch.compile`, afresh for each case. A string is its `mode`.
        peer: Somebody else's code. Its wrong result or exception is marked, and doesn't fail the run.
        requires: A `module` or `module:attribute` without which the variant is left out.
        devices: The device types that it runs on.
    """

    name: str
    forward: Callable[..., Any]
    _: KW_ONLY
    backward: Callable[..., object] | None = autograd_backward
    prepare: Callable[..., Mapping[str, Any]] | None = None
    reset: Callable[..., object] | None = None
    postprocess: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None
    compile: bool | str = False
    peer: bool = False
    requires: str | None = None
    devices: Sequence[str] = ("cpu", "cuda")

    def __post_init__(self) -> None:
        _check_text("a variant's name", self.name)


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
        context: Each case is made and run in a `with context():`, for a global setting that all variants share.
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
    context: Callable[[], AbstractContextManager[object]] = nullcontext

    def __post_init__(self) -> None:
        _check_text("a suite's name", self.name)
        if not self.name or not all(map(fits_a_name, self.name)):
            raise ValueError(f"a suite's name is a word of letters, digits, '_' and '-', got {self.name!r}")
        for name in (*self.dims, *self.outputs):
            _check_text("a name in dims or outputs", name)
        names = [REFERENCE, *(variant.name for variant in self.variants)]
        if len(set(names)) < len(names):
            raise ValueError(f"{self.name}: variants need distinct names, got {', '.join(names)}")
        if not self.shapes:
            raise ValueError(f"{self.name}: expected at least one shape")
        for shape in (*self.shapes, *self.cpu_shapes):
            if len(shape) != len(self.dims) or not all(isinstance(size, Integral) for size in shape):
                form = ",".join(self.dims)
                raise ValueError(f"{self.name}: expected shapes of the form {form} as integers, got {shape}")
