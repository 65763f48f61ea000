from collections.abc import Callable
from dataclasses import dataclass

from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import Call


@dataclass(frozen=True)
class Case:
    call: Call
    judge: Callable = assert_accurate_among_neighbours
    """`judge(call, results)` asserts that they are right."""
    never_broadcast: tuple[str, ...] = ()
    """Tensors whose values would make no sense with a stride of 0."""
    matrix_stacks: tuple[str, ...] = ()
    """Tensors in which one of the last two strides must be 1."""

    def describe(self):
        tensors = (
            f"{name}: {each.dtype} {list(each.shape)}, strides {list(each.stride())} from {each.storage_offset()}"
            for name, each in self.call.inputs().items()
        )
        return "\n".join([*tensors, f"options: {self.call.options}", f"gradients: {self.call.differentiable}"])
