"""Gradients that one product or sum makes for all the layers that share an input, one below the other."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from arcweld._dense.slots import widths
from arcweld._dense.tiers import split
from arcweld._library import Args, Op


class Joint:
    """Of one parameter of each layer. Those that aren't trained have no rows in it."""

    def __init__(self, *parameters: str) -> None:
        self.gradients = tuple(f"grad_{name}" for name in parameters)
        self._names = [(name, f"grad_{name}", f"wants_grad_{name}") for name in parameters]

    def allocate(self, args: Args) -> Tensor | None:
        """If their dtypes differ, autograd rounds each part to its own."""
        if not (trained := [args[name] for name, _, flag in self._names if args.get(flag)]):
            return None
        first: Tensor = trained[0]
        rows, dtype = 0, first.dtype
        for each in trained:
            rows, dtype = rows + each.shape[0], dtype if each.dtype == dtype else torch.float32
        return first.new_empty(rows, *first.shape[1:], dtype=dtype)

    def pairs(self, source: Tensor, joined: Tensor, args: Args) -> Iterable[tuple[Tensor, Tensor]]:
        """Blocks of `source`, which has the rows of every layer, each with the block of `joined` that it makes."""
        if source.shape[0] == joined.shape[0]:
            return ((source, joined),)
        layers = zip(split(source, widths(args)), self._names, strict=False)
        blocks = [block for block, (*_, flag) in layers if args[flag]]
        return zip(blocks, split(joined, [block.shape[0] for block in blocks]), strict=True)

    def share_out(self, joined: Tensor | None, args: Args) -> Args:
        gradients: Args = dict.fromkeys(self.gradients)
        if joined is not None:
            rows = {gradient: args[name].shape[0] for name, gradient, flag in self._names if args[flag]}
            gradients.update(zip(rows, split(joined, [*rows.values()]), strict=True))
        return gradients


class JointBackward(Op):
    """Some of its results are `joints`, and it returns their parts: no op of the dispatcher may return views."""

    def __init__(self, schema: str, joints: Mapping[str, Joint], results: Args, **options: Any) -> None:
        super().__init__(schema, results=results | {name: each.allocate for name, each in joints.items()}, **options)
        self._joints = joints
        others = (name for name in self.names if name not in joints)
        self.names = (*others, *(name for joint in joints.values() for name in joint.gradients))

    def by_name(self, args: Args) -> Args:
        results = super().by_name(args)
        for name, joint in self._joints.items():
            results |= joint.share_out(results.pop(name), args)
        return results
