"""One call of an op, forward and backward, and how its results are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from harness.layouts import copy_in_same_layout


def outputs_by_name(output):
    """A lone tensor is called "output"."""
    if isinstance(output, torch.Tensor):
        return {"output": output}
    fields = output if isinstance(output, dict) else vars(output)
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


@dataclass(frozen=True)
class Call:
    function: Callable
    """Returns a tensor, or tensors by name in a dict or a dataclass."""
    reference: Callable
    tensors: dict[str, torch.Tensor]
    differentiable: tuple[str, ...] = ()
    upstream: torch.Tensor | dict[str, torch.Tensor] | None = None
    """The output's gradient, or some outputs' gradients by name."""
    options: dict = field(default_factory=dict)
    written: tuple[str, ...] = ()
    """The tensors that the op updates in place. Each run gets copies of them, which are among its results."""

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def without(self, *names):
        tensors = {name: tensor for name, tensor in self.tensors.items() if name not in names}
        return replace(self, tensors=tensors, differentiable=tuple(n for n in self.differentiable if n in tensors))

    def upstreams(self):
        """As `inputs` names them."""
        gradients = {} if self.upstream is None else outputs_by_name(self.upstream)
        return {f"upstream_{name}": gradient for name, gradient in gradients.items()}

    def inputs(self):
        return self.tensors | self.upstreams()

    def with_inputs(self, **inputs):
        upstream = {name.removeprefix("upstream_"): inputs.pop(name, old) for name, old in self.upstreams().items()}
        return replace(self.with_tensors(**inputs), upstream=upstream.get("output", upstream or None))

    def map(self, change):
        """Changes every tensor, the upstream gradient included."""
        return self.with_inputs(**{name: change(tensor) for name, tensor in self.inputs().items()})

    def leaves(self):
        return {name: t.detach().requires_grad_(name in self.differentiable) for name, t in self.tensors.items()}

    def forward(self):
        return self.function(**self.tensors, **self.options)

    def differentiate(self, output, leaves, **options):
        """The outputs, and each gradient under its argument's name."""
        outputs, upstream = outputs_by_name(output), outputs_by_name(self.upstream)
        upstream = {name: gradient for name, gradient in upstream.items() if outputs[name].requires_grad}
        roots, wanted = [outputs[name] for name in upstream], [leaves[name] for name in self.differentiable]
        gradients = torch.autograd.grad(roots, wanted, list(upstream.values()), **options)
        assert not outputs.keys() & self.differentiable
        detached = {name: tensor.detach() for name, tensor in outputs.items()}
        return detached | dict(zip(self.differentiable, gradients, strict=True))

    def run(self, function=None):
        """The outputs, and each gradient or updated tensor under its argument's name."""
        written = {name: copy_in_same_layout(self.tensors[name]) for name in self.written}
        leaves = self.leaves() | written
        output = (function or self.function)(**leaves, **self.options)
        return self.differentiate(output, leaves) if self.differentiable else outputs_by_name(output) | written

    def truth(self):
        return self.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor).run(self.reference)


def changed(make, change, **arguments):
    """A maker of calls that passes each of `make`'s through `change`."""
    return lambda *args, **sizes: change(make(*args, **sizes), **arguments)


def with_options(make, **options):
    return changed(make, Call.with_options, **options)


def _relative_error(value, truth):
    difference = (value.double() - truth).masked_fill(value == truth, 0).norm()
    return torch.where(difference == 0, 0, difference / truth.nan_to_num(posinf=0, neginf=0).norm())


def relative_error(value, truth):
    """An infinity must be met exactly."""
    return float(_relative_error(value, truth))


def _fetch(tensors):
    """With one wait. On a GPU that several processes share, each wait costs a round of their time slices."""
    if len({tensor.device for tensor in tensors.values()}) != 1:
        return {name: tensor.tolist() for name, tensor in tensors.items()}
    return dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))


def assert_accurate(call, results=None):
    """Floats are within twice plain PyTorch's error in the same dtype, or 1e-5 if that is more. Integers are exact.

    Returns the truth.
    """
    results = results or call.run()
    truth, plain = call.truth(), call.run(call.reference)
    assert results.keys() == truth.keys()
    errors = {}
    for name, result in results.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        if result.is_floating_point():
            errors[name] = torch.stack([_relative_error(value, truth[name]) for value in (result, plain[name])])
        else:
            assert torch.equal(result, truth[name]), name
    for name, (error, plain_error) in _fetch(errors).items():
        assert error <= max(1e-5, 2 * plain_error), name
    return truth


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert (actual[name].shape, actual[name].itemsize) == (expected[name].shape, expected[name].itemsize), name
    for name, differs in _fetch({name: bits(actual[name]).ne(bits(expected[name])).any() for name in expected}).items():
        assert not differs, name


def assert_exact(call, results):
    assert_same_bits(results, call.run(call.reference))


def run_on_threads(call, count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return call.run()
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Op:
    name: str
    make: Callable[..., Call]
    """`make(device, dtype, *, rows, seed, **sizes)`, where `rows` is a tuple of the leading dimensions."""
    row_arguments: tuple[str, ...]
    """The tensors that have those leading dimensions."""
    tile_edges: dict[str, tuple[int, ...]]
    """For each size, the edges of every back end's tiles."""
    huge: dict
    """Sizes at which a row argument has more than 2**31 elements."""
    size_steps: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a size that has a multiple-of rule, or whose multiples pick a kernel, what "one off" is."""
    any_leading_dimensions: bool = False
    is_for_training: bool = False
    parameters: tuple[str, ...] = ()
    """What stays fp32 under autocast. Autocast leaves alone an op that has none."""
    layout_picks_kernel: tuple[str, ...] = ()
    """Tensors whose layout may send the op to another CUDA kernel, and so change the rounding."""
    is_composed: bool = False
    """Of the second tier: off Hopper's kernels it calls PyTorch's products, whose bits follow layouts and the batch."""
    judge: Callable = assert_accurate
    """`judge(call, results)` asserts that they are right."""
    results_not_by_row: tuple[str, ...] = ()
    """Results, other than scalars, whose first dimension isn't the rows."""

    def inputs_by_row(self, call):
        others = [f"upstream_{name}" for name in self.results_not_by_row]
        upstreams = {name: each for name, each in call.upstreams().items() if each.ndim and name not in others}
        return {name: call.tensors[name] for name in self.row_arguments if name in call.tensors} | upstreams
