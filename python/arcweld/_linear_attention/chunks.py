"""The part of the delta rule that all chunks do at once, in fp32.

In a chunk that starts from the state S, token i adds `outer(k_i, u_i)`. With D[i, j] the decay from after token j up to
and with token i, and e that from the chunk's start:

    (I + strict_lower(beta * D * (K @ K.T))) @ U = beta * (V - e * K @ S)
    out = scale * (e * Q @ S + (D * (Q @ K.T)) @ U)
    S <- e[-1] * S + (D[-1] * K).T @ U

A tensor of chunks is `[chunks, B, H, G, CHUNK, size]`, with G the value heads of one key head, or 1 for q and k.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 64
_L2_EPS = 1e-6


class Tokens(NamedTuple):
    """The rule's inputs, or their gradients. The gates have a last dimension of 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor


class Steps(NamedTuple):
    """One step of a scan for each chunk: `rows += reads @ S`, then `S <- decay * S + writes.T @ rows + inflow`."""

    decay: Tensor
    reads: Tensor
    rows: Tensor
    writes: Tensor
    inflow: Tensor | None = None


class Chunks:
    """What doesn't depend on the states. It takes over the tensors that it is given."""

    def __init__(self, tokens: Tokens, scale: float, l2norm: bool) -> None:
        self.q, self.k, self.v, log_decay, self.beta = tokens
        self._scale = scale
        self._inverse_norms = [_normalize(x) for x in (self.q, self.k)] if l2norm else None

        # Each exponent is summed from its own terms. A difference of running sums would lose a weak decay that follows
        # a strong one.
        square = log_decay.expand(*log_decay.shape[:-1], CHUNK)
        self._decays = square.tril(-1).cumsum(-2).exp_().tril_()
        self._from_start = log_decay.cumsum(-2).exp_()
        self._to_end = self._decays[..., -1:, :].mT
        self._decay = self._from_start[..., -1:, :]

        self._key_products = (self.k @ self.k.mT).tril_(-1) * self._decays
        identity = torch.eye(CHUNK, dtype=torch.float32, device=self.k.device)
        # Row-major matrices are the solver's transposes, so it copies neither this system nor the result.
        system = (self._key_products * self.beta).mT
        self._inverse: Tensor = torch.linalg.solve_triangular(system, identity, upper=True, unitriangular=True).mT
        solver = self._inverse * self.beta.mT
        self._updates = solver @ self.v  # U, once the scan has added the state's part.
        self._erasers = (solver.mul_(-self._from_start.mT).flatten(3, 4) @ self.k[:, :, :, 0]).view(self._by_key())
        self._writers = self.k * self._to_end

    def steps(self) -> Steps:
        return Steps(self._decay, self._erasers, self._updates, self._writers)

    def output(self, states: Tensor) -> Tensor:
        """After the scan, from the state that enters each chunk."""
        out = (self.q * self._from_start) @ states
        return _add_product(out, self._attention(), self._updates, self._scale)

    def reverse_steps(self, grad_out: Tensor) -> Steps:
        """Those of the states' gradient. Their `rows` become the gradient of U. It scales `grad_out` in place."""
        grad_out *= self._scale
        inflow = (self.q * self._from_start).mT @ grad_out
        return Steps(self._decay, self._writers, self._attention().mT @ grad_out, self._erasers, inflow)

    def gradients(self, states: Tensor, grad_states: Tensor, grad_updates: Tensor, grad_out: Tensor) -> Tokens:
        """After both scans. `grad_states` is the gradient of the state that leaves each chunk."""
        q, k, beta, updates = self.q, self.k, self.beta, self._updates
        solved = self._inverse.mT @ grad_updates
        grad_attention = grad_out @ updates.mT
        grad_system = (solved @ updates.mT).neg_()

        # The gradients that pass through the states, each with its decay.
        q_by_read = (grad_out @ states.mT).mul_(self._from_start)
        k_by_erasing = (solved @ states.mT).mul_(-self._from_start)
        k_by_write = (updates @ grad_states.mT).mul_(self._to_end)
        erased = _dot(k_by_erasing, k)

        pairs = grad_system * self._key_products
        grad_beta = _dot(solved, self.v) + erased + pairs.sum(-1, keepdim=True)
        from_start = torch.addcmul(_dot(q_by_read, q), erased, beta)
        from_start[..., -1:, :] += self._decay * (states * grad_states).sum((-2, -1), keepdim=True)
        grad_attention *= self._decays
        pairs.mul_(beta).addcmul_(grad_attention, q @ k.mT)
        pairs[..., -1:, :] += _dot(k_by_write, k).mT
        grad_log_decay = _sum_over_spans(pairs, from_start)

        grad_qk = _sum_group(grad_attention)
        grad_kk = _sum_group(grad_system.mul_(self._decays).mul_(beta)).tril_(-1)
        grad_q = _add_product(_sum_group(q_by_read), grad_qk, k)
        grad_k = _add_product(_sum_group(k_by_write.addcmul_(k_by_erasing, beta)), grad_qk.mT, q)
        _add_product(grad_k, grad_kk + grad_kk.mT, k)
        if self._inverse_norms is not None:
            for gradient, unit, inverse_norm in zip((grad_q, grad_k), (q, k), self._inverse_norms, strict=True):
                gradient.addcmul_(unit, _dot(gradient, unit), value=-1).mul_(inverse_norm)
        return Tokens(grad_q, grad_k, solved.mul_(beta), grad_log_decay, grad_beta)

    def _attention(self) -> Tensor:
        return (self.q @ self.k.mT) * self._decays

    def _by_key(self) -> tuple[int, ...]:
        return *self.v.shape[:-1], self.k.shape[-1]


def _sum_over_spans(pairs: Tensor, from_start: Tensor) -> Tensor:
    """The gradient of each log-decay: the sum of the terms whose decay spans that token.

    `pairs[i, j]` spans the tokens after j up to i, and `from_start[i]` all up to i. Every term of a sum has that
    token's decay as a factor. The usual difference of two running sums has terms that don't, and cancel.
    """
    pairs[..., :1] += from_start
    later = pairs.cumsum(-1).tril_(-1).sum(-2)
    return torch.cat([from_start.sum(-2), later[..., :-1]], -1).unsqueeze(-1)


def _normalize(x: Tensor) -> Tensor:
    """In place. Returns the factor."""
    inverse_norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(_L2_EPS).rsqrt_()
    x *= inverse_norm
    return inverse_norm


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _sum_group(x: Tensor) -> Tensor:
    return x if x.shape[3] == 1 else x.sum(3, keepdim=True)


def _add_product(total: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """`scale * (total + a @ b)`, in place."""
    matrices = total.view(total.shape[:-2].numel(), *total.shape[-2:])
    matrices.baddbmm_(a.flatten(0, -3), b.flatten(0, -3), beta=scale, alpha=scale)
    return total
