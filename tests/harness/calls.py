"""One call of an op, forward and backward, and how its results are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from harness.layouts import copy_in_same_layout


@dataclass(frozen=True)
class Call:
    function: Callable
    """Returns a tensor, or tensors by name."""
    reference: Callable
    tensors: dict[str, torch.Tensor]
    differentiable: tuple[str, ...] = ()
    upstream: torch.Tensor | None = None
    options: dict = field(default_factory=dict)
    written: tuple[str, ...] = ()
    """The tensors that the op updates in place. Each run gets copies of them, which are among its results."""

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def inputs(self):
        return self.tensors if self.upstream is None else self.tensors | {"upstream": self.upstream}

    def with_inputs(self, upstream=None, **tensors):
        return replace(self.with_tensors(**tensors), upstream=self.upstream if upstream is None else upstream)

    def map(self, change):
        """Changes every tensor, the upstream gradient included."""
        return self.with_inputs(**{name: change(tensor) for name, tensor in self.inputs().items()})

    def leaves(self):
        return {name: t.detach().requires_grad_(name in self.differentiable) for name, t in self.tensors.items()}

    def forward(self):
        return self.function(**self.tensors, **self.options)

    def run(self, function=None):
        """The outputs, and each gradient or updated tensor under its argument's name."""
        written = {name: copy_in_same_layout(self.tensors[name]) for name in self.written}
        leaves = self.leaves() | written
        output = (function or self.function)(**leaves, **self.options)
        if not self.differentiable:
            return (output if isinstance(output, dict) else {"output": output}) | written
        gradients = torch.autograd.grad(output, [leaves[name] for name in self.differentiable], self.upstream)
        return {"output": output.detach(), **dict(zip(self.differentiable, gradients, strict=True))}

    def truth(self):
        return self.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor).run(self.reference)


def relative_error(value, truth):
    difference = (value.double() - truth).norm()
    return 0.0 if difference == 0 else float(difference / truth.norm())


def assert_accurate(call, results=None):
    """Floats are within twice plain PyTorch's error in the same dtype, or 1e-5 if that is more. Integers are exact."""
    results = results or call.run()
    truth, plain = call.truth(), call.run(call.reference)
    for name, result in results.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        if result.is_floating_point():
            assert relative_error(result, truth[name]) <= max(1e-5, 2 * relative_error(plain[name], truth[name])), name
        else:
            assert torch.equal(result, plain[name]), name


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape, name
        assert torch.equal(bits(actual[name]), bits(expected[name])), name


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
    parameters: tuple[str, ...] = ()
    """What stays fp32 under autocast. Only a differentiable op has any."""
    layout_picks_kernel: tuple[str, ...] = ()
    """Tensors whose layout may send the op to another CUDA kernel, and so change the rounding."""
    judge: Callable = assert_accurate
    """`judge(call, results)` asserts that they are right."""
    results_not_by_row: tuple[str, ...] = ()
    """Results whose first dimension isn't the rows."""
