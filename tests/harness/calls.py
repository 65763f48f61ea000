"""One call of an op, forward and backward, and how its results are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Call:
    function: Callable
    reference: Callable
    tensors: dict[str, torch.Tensor]
    differentiable: tuple[str, ...]
    upstream: torch.Tensor
    options: dict = field(default_factory=dict)

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def map(self, change):
        """Changes every tensor, the upstream gradient included."""
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, upstream=change(self.upstream))

    def leaves(self):
        return {name: t.detach().requires_grad_(name in self.differentiable) for name, t in self.tensors.items()}

    def forward(self):
        return self.function(**self.tensors, **self.options)

    def run(self, function=None):
        """The output, and each gradient under its argument's name."""
        leaves = self.leaves()
        output = (function or self.function)(**leaves, **self.options)
        gradients = torch.autograd.grad(output, [leaves[name] for name in self.differentiable], self.upstream)
        return {"output": output.detach(), **dict(zip(self.differentiable, gradients, strict=True))}

    def truth(self):
        return self.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor).run(self.reference)


def relative_error(value, truth):
    difference = (value.double() - truth).norm()
    return 0.0 if difference == 0 else float(difference / truth.norm())


def assert_accurate(call, results=None):
    """Each result is within twice plain PyTorch's error in the same dtype, or 1e-5 if that is more."""
    results = results or call.run()
    truth, plain = call.truth(), call.run(call.reference)
    for name, result in results.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        assert relative_error(result, truth[name]) <= max(1e-5, 2 * relative_error(plain[name], truth[name])), name


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape, name
        assert torch.equal(bits(actual[name]), bits(expected[name])), name
