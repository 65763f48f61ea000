"""The scan: a state, or its gradient, on its way from chunk to chunk."""

import torch
from torch import Tensor

from arcweld._linear_attention.chunks import Steps
from arcweld._linear_attention.packing import Packing


class Carry:
    """Through the rows of a batch, side by side. States are `[N, HV, K, V]`, in fp32.

    Attributes:
        state: What the last chunk so far has left. It is replaced, and never written to.
    """

    def __init__(self, start: Tensor, *, is_reversed: bool) -> None:
        self.state, self._is_reversed = start.flatten(0, 1), is_reversed
        self._shape = start.shape

    def scan(self, chunks: slice, steps: Steps) -> Tensor:
        """Takes three launches for each chunk. Completes `steps.rows`, and returns the state that enters each."""
        states = self.state.new_empty((len(steps.rows) + 1, *self.state.shape))
        entering, leaving = (states[1:], states[:-1]) if self._is_reversed else (states[:-1], states[1:])
        entering[-1 if self._is_reversed else 0] = self.state
        return self._run(steps, entering, leaving, None)

    def finish(self) -> Tensor:
        """Each sequence's state, once all chunks have been scanned."""
        return self.state.view(self._shape)

    def _run(self, steps: Steps, entering: Tensor, leaving: Tensor, starts: Tensor | None) -> Tensor:
        """A chunk that `starts` keeps what `entering` has. Without that, `entering` and `leaving` overlap."""
        decay, reads, rows, writes = (x.flatten(1, 3).unbind() for x in (*steps[:3], steps.writes.mT))
        inflow = None if steps.inflow is None else steps.inflow.flatten(1, 3).unbind()
        before, after, state = entering.unbind(), leaving.unbind(), self.state
        is_start = None if starts is None else starts.unbind()
        for i in range(len(rows))[:: -1 if self._is_reversed else 1]:
            if is_start is not None:
                torch.where(is_start[i], before[i], state, out=before[i])
            rows[i].baddbmm_(reads[i], before[i])
            if inflow is None:
                torch.mul(decay[i], before[i], out=after[i])
            else:
                torch.addcmul(inflow[i], decay[i], before[i], out=after[i])
            state = after[i].baddbmm_(writes[i], rows[i])
        self.state = state.clone()
        return entering.view(*steps.rows.shape[:4], *state.shape[1:])


class PackedCarry(Carry):
    """Through one row, whose chunks may each start or end a sequence. That takes a fourth launch for each."""

    def __init__(self, start: Tensor, packing: Packing, *, is_reversed: bool, finishes: bool) -> None:
        super().__init__(start[:1], is_reversed=is_reversed)
        self._start, self._owners = start, packing.owners
        self._starts, finishing = packing.ends[::-1] if is_reversed else packing.ends
        # An empty sequence keeps its state. The chunks that finish nothing write to a spare one.
        self._finished = torch.cat([start, start[:1]]) if finishes else None
        self._targets = packing.owners.masked_fill(~finishing, len(start))

    def scan(self, chunks: slice, steps: Steps) -> Tensor:
        entering = self._start.index_select(0, self._owners[chunks])
        leaving = entering.new_empty(entering.shape)
        states = self._run(steps, entering, leaving, self._starts[chunks])
        if self._finished is not None:
            self._finished.index_copy_(0, self._targets[chunks], leaving)
        return states

    def finish(self) -> Tensor:
        assert self._finished is not None
        return self._finished[:-1]
