"""The delta rule's two passes, composed of PyTorch's products. They take the chunks a slab at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from arcweld._library import Args
from arcweld._linear_attention.carry import Carry, PackedCarry
from arcweld._linear_attention.chunks import CHUNK, Chunks, Tokens
from arcweld._linear_attention.packing import Packing
from arcweld._linear_attention.sequences import check_bounds, count_sequences

# In each of a slab's fp32 tensors, of which backward has about two dozen. The CPU's should stay near its caches.
SLAB_ELEMENTS = {"cpu": 2**21, "cuda": 5 * 2**23}


class _Pass:
    """A call's tokens as `[B, T, heads, size]`. Packed ones are spread out to whole chunks."""

    def __init__(self, args: Args) -> None:
        q, v, bounds = args["q"], args["v"], args["cu_seqlens"]
        batch, length, self._heads, key_size = q.shape
        self._args = args
        self._scale = max(key_size, 1) ** -0.5 if args["scale"] is None else args["scale"]
        self._state_shape = (count_sequences(q, bounds), v.shape[2], key_size, v.shape[3])
        self.is_empty = not (q.numel() and v.numel() and self._state_shape[0])
        if self.is_empty:
            return
        self.packing = None if bounds is None else Packing(bounds, length)
        self.raw_gates = [self.spread(args[name]).float().contiguous() for name in gate_names(args)]
        gates = (self.clear_padding(gate)[..., None] for gate in self._gates(*self.raw_gates))
        self.tokens = Tokens(self.spread(q), self.spread(args["k"]), self.spread(v), *gates)

        chunk_elements = batch * v.shape[2] * max(CHUNK, key_size) * max(CHUNK, v.shape[3]) // 2
        count = -(-self.tokens.q.shape[1] // CHUNK)
        slabs = -(-count * chunk_elements // SLAB_ELEMENTS["cpu" if q.is_cpu else "cuda"])
        step = -(-count // slabs)
        self.slabs = [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def _gates(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if "A_log" not in self._args:
            return a, b
        return functional.softplus(a + self._args["dt_bias"]).mul_(self.rates()), b.sigmoid()

    def rates(self) -> Tensor:
        rates: Tensor = -self._args["A_log"].float().contiguous().exp()
        return rates

    def spread(self, x: Tensor) -> Tensor:
        return x if self.packing is None else self.packing.spread(x)

    def clear_padding(self, spread: Tensor) -> Tensor:
        return spread if self.packing is None else self.packing.clear_padding(spread)

    def staging(self, out: Tensor) -> Tensor:
        """Where to put a result before `collect`."""
        return out if self.packing is None else out.new_empty((1, len(self.packing.is_padding), *out.shape[2:]))

    def collect(self, spread: Tensor, out: Tensor) -> None:
        if self.packing is not None:
            self.packing.collect(spread.to(out.dtype), out)
        elif spread is not out:
            out.copy_(spread)

    def chunks(self, slab: slice) -> Chunks:
        return Chunks(Tokens(*(self.read(x, slab) for x in self.tokens)), self._scale, self._args["l2norm"])

    def read(self, x: Tensor, slab: slice) -> Tensor:
        """A tensor of chunks, in new memory. Padding neither decays a state nor adds to it."""
        batch, _, heads, size = x.shape
        count, x = slab.stop - slab.start, x[:, slab.start * CHUNK : slab.stop * CHUNK]
        if padding := count * CHUNK - x.shape[1]:
            x = functional.pad(x, (0, 0, 0, 0, 0, padding))
        chunks = torch.empty((count, batch, heads, CHUNK, size), dtype=torch.float32, device=x.device)
        chunks.permute(1, 0, 3, 2, 4).copy_(x.unflatten(1, (count, CHUNK)))
        return chunks.view(count, batch, self._heads, heads // self._heads, CHUNK, size)

    @staticmethod
    def write(chunks: Tensor, slab: slice, out: Tensor) -> None:
        by_token, out = chunks.flatten(2, 3).permute(1, 0, 3, 2, 4), out[:, slab.start * CHUNK : slab.stop * CHUNK]
        if out.shape[1] % CHUNK:
            out.copy_(by_token.flatten(1, 2)[:, : out.shape[1]])
        else:
            out.unflatten(1, by_token.shape[1:3]).copy_(by_token)

    def as_kv(self, states: Tensor) -> Tensor:
        return states.mT if self._args["state_layout"] == "vk" else states

    def start(self, states: Tensor | None) -> Tensor:
        if states is None:
            return torch.zeros((), dtype=torch.float32, device=self._args["q"].device).expand(self._state_shape)
        return self.as_kv(states).float()

    def carry(self, states: Tensor | None, *, is_reversed: bool, finishes: bool) -> Carry:
        if self.packing is None:
            return Carry(self.start(states), is_reversed=is_reversed)
        return PackedCarry(self.start(states), self.packing, is_reversed=is_reversed, finishes=finishes)

    def fill_if_bounds_are_bad(self, results: list[Tensor | None], value: float) -> None:
        for result in results:
            if self.packing is not None and result is not None:
                result.masked_fill_(~self.packing.are_valid, value)

    def pass_state_on(self, states: Tensor | None, out: Tensor | None) -> None:
        """For a call with nothing to compute."""
        if out is not None:
            self.as_kv(out).copy_(self.start(states))


def gate_names(args: Args) -> tuple[str, str]:
    return ("a", "b") if "A_log" in args else ("log_decay", "beta")


def run_forward(op: str, args: Args) -> None:
    q, out, state = args["q"], args["out"], args["state"]
    if q.is_cpu:
        check_bounds(op, q, args["cu_seqlens"])
    with _in_fp32(q):
        work = _Pass(args)
        if work.is_empty:
            out.zero_()
            return work.pass_state_on(args["initial_state"], state)
        carry = work.carry(args["initial_state"], is_reversed=False, finishes=state is not None)
        staged = work.staging(out)
        for slab in work.slabs:
            chunks = work.chunks(slab)
            work.write(chunks.output(carry.scan(slab, chunks.steps())), slab, staged)
            del chunks
        work.collect(staged, out)
        if state is not None:
            work.as_kv(state).copy_(carry.finish())
        return work.fill_if_bounds_are_bad([out, state], torch.nan)


def run_backward(args: Args) -> None:
    grad_initial = args["grad_initial_state"]
    with _in_fp32(args["q"]):
        work = _Pass(args)
        if work.is_empty:
            for name in ("q", "k", "v", *gate_names(args), "A_log", "dt_bias"):
                if (gradient := args.get(f"grad_{name}")) is not None:
                    gradient.zero_()
            return work.pass_state_on(args["grad_state"], grad_initial)
        outs = [args[f"grad_{name}"] for name in "qkv"]
        staged = [None if out is None else work.staging(out) for out in outs]
        grad_gates = [gate.new_empty(gate.shape) for gate in work.raw_gates]
        reverse = work.carry(args["grad_state"], is_reversed=True, finishes=grad_initial is not None)
        _differentiate_slabs(work, args, reverse, [*staged, *(gradient[..., None] for gradient in grad_gates)])

        for spread, out in zip(staged, outs, strict=True):
            if spread is not None:
                work.collect(spread, out)
        _differentiate_gates(work, args, *grad_gates)
        if grad_initial is not None:
            work.as_kv(grad_initial).copy_(reverse.finish())
        return work.fill_if_bounds_are_bad([grad_initial], 0)


def _differentiate_slabs(work: _Pass, args: Args, reverse: Carry, outs: list[Tensor | None]) -> None:
    """A first scan finds the state that enters each slab. From the last slab on, each then recomputes its chunks'."""
    carry = work.carry(args["initial_state"], is_reversed=False, finishes=False)
    entering = [carry.state]
    for slab in work.slabs[:-1]:
        carry.scan(slab, work.chunks(slab).steps())
        entering.append(carry.state)

    v = work.tokens.v
    upstream = v.new_zeros(()).expand(v.shape) if args["grad_out"] is None else work.spread(args["grad_out"])

    def differentiate(slab: slice) -> Tokens:
        chunks, grad_out = work.chunks(slab), work.read(upstream, slab)
        states = carry.scan(slab, chunks.steps())
        steps = chunks.reverse_steps(grad_out)
        grad_states, grad_updates = reverse.scan(slab, steps), steps.rows
        del steps
        return chunks.gradients(states, grad_states, grad_updates, grad_out)

    for slab in reversed(work.slabs):
        carry.state = entering.pop()
        for gradient, out in zip(differentiate(slab), outs, strict=True):
            if out is not None:
                work.write(gradient, slab, out)


def _differentiate_gates(work: _Pass, args: Args, grad_a: Tensor, grad_b: Tensor) -> None:
    """From the gradients of the log-decay and of beta, which it overwrites."""
    if "A_log" in args:
        a, b = work.raw_gates
        grad_log_rates = work.clear_padding(grad_a * work.tokens.log_decay[..., 0])
        work.clear_padding(grad_a.mul_(work.rates()).mul_((a + args["dt_bias"]).sigmoid_()))
        grad_b.mul_(b.sigmoid()).mul_(b.neg().sigmoid_())  # 1 - beta would cancel near 1.
        for name, terms in (("grad_A_log", grad_log_rates), ("grad_dt_bias", grad_a)):
            if args[name] is not None:
                args[name].copy_(terms.sum((0, 1)))
    for name, gradient in zip(gate_names(args), (grad_a, grad_b), strict=True):
        if args[f"grad_{name}"] is not None:
            work.collect(gradient, args[f"grad_{name}"])


def _in_fp32(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)
