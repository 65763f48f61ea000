"""What the head's cases share with the losses'."""

from dataclasses import replace

import torch

from harness.accuracy import assert_accurate_among_neighbours
from harness.tokens import IGNORED, STATS

SCALING = {"logit_scale": (0.25, 1.5), "softcap": (5.0, 30.0)}
SMOOTHING = {"label_smoothing": (0.1, 1.0), "z_loss": (1e-3, 0.1)}


def deviation(dice):
    """Flat, usual or peaked logits."""
    return dice.choice((0.1, 3.0, 3.0, 8.0))


def reduction(dice):
    return dice.choice(("none", "sum", "mean"))


def some_stats(dice):
    return tuple(dice.sample(STATS, dice.randint(1, len(STATS))))


def with_stats(dice, call):
    return call.with_options(entropy="entropy" in call.upstream or dice.one_in(2), argmax=dice.one_in(2))


def with_ignored(dice, call):
    target, ignore_index = call.tensors["target"], dice.choice((IGNORED, IGNORED, -1, 0))
    target = target.clamp(min=0).masked_fill(dice.share(target.shape), ignore_index)
    return call.with_tensors(target=target).with_options(ignore_index=ignore_index)


def with_mask(dice, call):
    mask = ~dice.share(call.tensors["mask"].shape)
    dtype = dice.choice((torch.bool, torch.int64, torch.uint8, torch.float32))
    return dice.drop(call.with_tensors(mask=mask.to(dtype)), "mask")


def with_banned(dice, call, name):
    """Now and then bans some of the tokens that are nobody's target, in the tensor `name`."""
    if name not in call.tensors or not dice.one_in(5):
        return call
    tensor = call.tensors[name]
    banned = torch.rand(tensor.shape[-1], generator=dice.generator) < dice.choice((0.1, 0.9))
    banned[call.tensors["target"].clamp(min=0)] = False
    banned[0] = False
    return call.with_tensors(**{name: tensor.masked_fill(banned, -torch.inf)})


def with_temperature(dice, call):
    """A number, or a tensor that broadcasts to the tokens."""
    if dice.one_in(3):
        shape = [dice.choice((size, size, 1)) for size in call.tensors["target"].shape]
        return call.with_tensors(temperature=torch.rand(shape, generator=dice.generator) + 0.5)
    return call.with_options(**dice.options(temperature=(0.7, 2.0)))


def with_divisor(dice, call):
    if call.options["reduction"] != "mean" or dice.one_in(2):
        return call
    return call.with_options(divisor=37.0) if dice.one_in(2) else call.with_tensors(divisor=torch.tensor(41))


def judge(call, results):
    """Plain PyTorch rounds the head's logits, so the accuracy rule alone would pass log-probs that are far off."""
    truth = assert_accurate_among_neighbours(call, results, unless="argmax")
    for name in results.keys() & {"output", *STATS}:
        torch.testing.assert_close(results[name].double(), truth[name], rtol=1e-5, atol=2e-4)
    if "argmax" in results and not torch.equal(results["argmax"], truth["argmax"]):
        _assert_ties_in_fp32(call, results["argmax"], truth["argmax"])
    return truth


def _assert_ties_in_fp32(call, ours, true):
    """A product's rounding, or a soft cap far into its tail, can make unequal logits equal."""
    assert "softcap" in call.options or "hidden" in call.tensors, "argmax"
    assert torch.equal(ours < 0, true < 0), "argmax"
    whole = {name: tensor for name, tensor in call.tensors.items() if name not in ("ids", "support")}
    forward = replace(call, tensors=whole, differentiable=()).with_options(ignore_index=-1)
    torch.testing.assert_close(
        *(forward.with_tensors(target=t).truth()["logp"] for t in (ours, true)), rtol=0, atol=1e-5
    )
