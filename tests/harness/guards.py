"""Guard bytes round every buffer of a call: its inputs, and the outputs and workspaces that the library allocates."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

from harness.calls import bits

GUARD_BYTES = 4096
# Repeated, it is a NaN that no arithmetic makes in every float dtype, and an index far out of range.
_PATTERN = 0x7FFB


def _poisoned(content_bytes, device):
    """Room for the content and both guards."""
    halves = GUARD_BYTES + (content_bytes + 1) // 2
    return torch.full((halves,), _PATTERN, dtype=torch.int16, device=device).view(torch.uint8)


def _between_guards(memory, like):
    """A tensor that is laid out as `like`. To autograd it isn't a view."""
    offset = GUARD_BYTES // like.itemsize + like.storage_offset()
    tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), offset, like.shape, like.stride())


@dataclass(frozen=True)
class _Buffer:
    name: str
    memory: torch.Tensor
    before: torch.Tensor
    """The same bytes on the CPU, before the call."""
    writable: torch.Tensor | None
    """The layout of the elements that the call may change."""

    def assert_intact(self, after):
        if self.writable is not None:
            _between_guards(self.before, self.writable).copy_(_between_guards(after, self.writable))
        if not torch.equal(after, self.before):
            changed = (after != self.before).nonzero().flatten() - GUARD_BYTES
            raise AssertionError(f"{self.name} has stray writes, from byte {changed[0]} to {changed[-1]}")


def _place(name, tensor, device, is_written):
    content = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    before = _poisoned(len(content), "cpu")
    before[GUARD_BYTES:][: len(content)] = content
    return _Buffer(name, before.to(device, copy=True, non_blocking=True), before, tensor if is_written else None)


@contextmanager
def _guarded_allocations(buffers):
    """Replaces the two functions that the library allocates with. A dispatch mode wouldn't see inside its ops."""

    def guarded(allocate, *args, **kwargs):
        like = allocate(*args, **kwargs)
        poisoned = partial(_poisoned, like.untyped_storage().nbytes())
        name = f"the new {like.dtype} {list(like.shape)}"
        buffers.append(_Buffer(name, poisoned(like.device), poisoned("cpu"), like))
        return _between_guards(buffers[-1].memory, like)

    new_empty = partial(guarded, torch.Tensor.new_empty)
    with (
        mock.patch.object(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs)),
        mock.patch.object(torch, "empty_like", partial(guarded, torch.empty_like)),
    ):
        yield


def _download(tensors):
    """In one copy, since each wait for a GPU that processes share costs a round of their time slices."""
    pieces = [bits(tensor) for tensor in tensors]
    copies = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
    return [copy.clone().view(like.dtype).view(like.shape) for copy, like in zip(copies, tensors, strict=True)]


def run_guarded(call, device):
    """Runs a call of CPU tensors on `device`, in the same layouts, and returns its results on the CPU.

    Asserts that no byte changed in a guard, an input or the gaps of a strided tensor. New memory is poisoned too.
    """
    inputs = call.inputs()
    buffers = [_place(name, tensor, device, name in call.written) for name, tensor in inputs.items()]
    placed = {buffer.name: _between_guards(buffer.memory, inputs[buffer.name]) for buffer in buffers}
    with _guarded_allocations(buffers):
        results = replace(call.with_inputs(**placed), written=()).run()
    results |= {name: placed[name] for name in call.written}

    copies = _download([*(buffer.memory for buffer in buffers), *results.values()])
    for buffer, after in zip(buffers, copies, strict=False):
        buffer.assert_intact(after)
    return dict(zip(results, copies[len(buffers) :], strict=True))


def run_on_poisoned_memory(call):
    """In deterministic mode PyTorch fills new memory with NaN, or with 0xFF bytes."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1).isnan().all()
        return call.run()
    finally:
        torch.use_deterministic_algorithms(False)
