"""The random choices that every op's cases share."""

import random

import torch

from harness.normals import FLOATS


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def one_in(self, count):
        return self.randrange(count) == 0

    def dtype(self):
        """fp32 has the fewest kernels of its own."""
        return self.choices(FLOATS, (2, 2, 1))[0]

    def other_dtype(self, usual):
        return self.choice(FLOATS) if self.one_in(3) else usual

    def share(self, shape):
        """A mask that is true nowhere, in a few places, in most, or seldom everywhere."""
        return torch.rand(shape, generator=self.generator) < self.choices((0, 0.1, 0.6, 1), (8, 8, 4, 1))[0]

    def options(self, **choices):
        """Each is left out half the time."""
        return {name: self.choice(values) for name, values in choices.items() if self.one_in(2)}

    def sizes(self, cost, budget, *, aligned=(), **edges):
        """For each name a size near one of its edges, or anywhere below the last, such that `cost(**sizes)` fits.

        Those in `aligned` are often all multiples of 8, as the fastest kernels need. A few cases get a larger budget.
        """
        budget *= 8 if self.one_in(16) else 1
        steps = dict.fromkeys(aligned if self.random() < 0.6 else (), 8)
        # One size is kept while the others are drawn again, or the largest edges would never fit.
        kept = {}
        for attempt in range(10_000):
            sizes = {name: self._size(each, steps.get(name, 1)) for name, each in edges.items()} | kept
            if cost(**sizes) <= budget:
                return sizes
            if attempt % 200 == 0:
                name = self.choice(list(edges))
                kept = {name: self._size(edges[name], steps.get(name, 1))}
        raise AssertionError(f"no sizes fit a budget of {budget}")

    def _size(self, edges, step):
        if self.one_in(2):
            size = self.choice(edges) + step * self.randint(-1, 1)
        else:
            size = round((edges[-1] + 1) ** self.random())
        return max(-(-size // step) * step, step)

    def leading(self, rows, most=3):
        """Up to `most` dimensions that hold about as many rows, and now and then none."""
        if self.one_in(50):
            rows = 0
        outer = [self.randint(1, 3) for _ in range(self.randrange(most) if rows > 8 else 0)]
        return (*outer, rows // torch.Size(outer).numel())

    def make(self, maker, dtype=None, **sizes):
        """A call from one of the makers in `harness.ops`."""
        return maker("cpu", dtype or self.dtype(), seed=self.getrandbits(31), **sizes)

    def drop(self, call, *names):
        """Leaves out each of these optional tensors, a third of the time."""
        return call.without(*(name for name in names if self.one_in(3)))

    def retype(self, call, *names):
        """Gives some of these tensors a float dtype of their own."""
        present = {name: call.tensors[name] for name in names if name in call.tensors}
        return call.with_tensors(**{name: t.to(self.other_dtype(t.dtype)) for name, t in present.items()})
