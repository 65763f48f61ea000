"""Seeded inputs for the head and the losses, and the bound on their per-token results."""

from dataclasses import replace

import torch

from harness.calls import assert_accurate

IGNORED = -100
STATS = ("logp", "lse", "entropy")


class Draw:
    def __init__(self, device, seed):
        self._seed = seed
        self._source = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, **self._source)

    def uniform(self, *shape):
        return torch.rand(shape, **self._source)

    def targets(self, rows, vocab):
        """Every seventh is ignored."""
        target = torch.randint(vocab, rows, **self._source)
        target.view(-1)[3::7] = IGNORED
        return target

    def loss_gradient(self, rows, reduction):
        """A reduced loss gets 1, which has a path of its own, when the seed is even."""
        if reduction == "none":
            return self.normal(*rows)
        return torch.tensor(-2.5 if self._seed % 2 else 1.0, device=self._source["device"])


def with_temperatures(call):
    target = call.tensors["target"]
    return call.with_tensors(temperature=Draw(target.device, 200).uniform(*target.shape) + 0.5)


def assert_keeps_fp32_accuracy(call, results, truth=None):
    """Log-probs, entropies and losses are within 2e-4 of the truth, whatever the inputs' dtype."""
    truth = truth or replace(call, differentiable=()).truth()
    for name in results.keys() - call.differentiable:
        torch.testing.assert_close({name: results[name].to(truth[name].dtype)}, {name: truth[name]}, rtol=0, atol=2e-4)


def assert_right(call):
    """By the accuracy rule and by that bound. Returns the results."""
    results = call.run()
    assert_keeps_fp32_accuracy(call, results, assert_accurate(call, results))
    return results


def peak_extra_bytes(function):
    """As requested from PyTorch's CUDA allocator, which may hand out larger blocks."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    function()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
