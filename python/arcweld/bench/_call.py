"""One variant bound to one set of inputs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from arcweld.bench._suite import Case, Variant


def storage_bytes(tree: object) -> list[Tensor]:
    """A byte view of each storage in `tree`. Bytes compare and copy alike whatever the strides, and NaNs included."""
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in storages.values()]


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    if tensors is None:
        return ()
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


@dataclass(frozen=True)
class InputSet:
    """Everything that a call reads, detached from autograd."""

    inputs: Mapping[str, Any]
    upstream: tuple[Tensor | None, ...] = ()
    differentiable: tuple[str, ...] = ()

    @classmethod
    def of(cls, case: Case, *, backward: bool) -> "InputSet":
        inputs = tree_map_only(Tensor, Tensor.detach, dict(case.inputs))
        if not backward:
            return cls(inputs)
        names = tuple(name for name, value in case.inputs.items() if isinstance(value, Tensor) and value.requires_grad)
        return cls(inputs, _as_tuple(case.upstream), names)

    def copy(self) -> "InputSet":
        """Unlike `clone`, this keeps every stride and offset, and views of one storage stay so."""
        return copy.deepcopy(self)

    def in_float64(self) -> "InputSet":
        def widen(tensor: Tensor) -> Tensor:
            return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

        inputs, upstream = tree_map_only(Tensor, widen, (self.inputs, self.upstream))
        return InputSet(inputs, upstream, self.differentiable)


class Call:
    """Runs the forward pass, and the backward pass if the set has upstream gradients. Keeps the latest results."""

    def __init__(self, variant: Variant, inputs: InputSet) -> None:
        self._variant = variant
        self._upstream = inputs.upstream
        self._input_names = list(inputs.inputs)
        prepared = variant.prepare(**inputs.inputs) if variant.prepare else {}
        self._arguments = {**inputs.inputs, **prepared}
        self._leaves = {name: self._arguments[name].detach().requires_grad_() for name in inputs.differentiable}
        self._arguments |= self._leaves
        self._outputs: Sequence[Tensor] = ()

    def __call__(self) -> None:
        self.drop_results()
        with torch.set_grad_enabled(bool(self._upstream)):
            outputs = _as_tuple(self._variant.forward(**self._arguments))
        if self._upstream and self._variant.backward:
            self._variant.backward(outputs, self._upstream, **self._arguments)
            outputs = tuple(output.detach() for output in outputs)
        self._outputs = outputs

    def drop_results(self) -> None:
        self._outputs = ()
        for leaf in self._leaves.values():
            leaf.grad = None

    def run_reset_hook(self) -> None:
        if self._variant.reset:
            with torch.no_grad():
                self._variant.reset(**self._arguments)

    def input_storages(self) -> list[Tensor]:
        """What must be the same before every call. Buffers that `prepare` added are not part of it."""
        return storage_bytes(([self._arguments[name] for name in self._input_names], self._upstream))

    def held_bytes(self) -> int:
        gradients = [leaf.grad for leaf in self._leaves.values()]
        return sum(map(len, storage_bytes((self._arguments, self._upstream, self._outputs, gradients))))

    def results(self, output_names: Sequence[str]) -> Mapping[str, Tensor]:
        names = [*output_names, *(f"output{index}" for index in range(len(output_names), len(self._outputs)))]
        results = dict(zip(names, self._outputs, strict=False))
        results |= {f"grad_{name}": leaf.grad for name, leaf in self._leaves.items() if leaf.grad is not None}
        return self._variant.postprocess(results) if self._variant.postprocess else results
