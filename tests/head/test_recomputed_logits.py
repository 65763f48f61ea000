"""Backward divides the logits that it computes by forward's sum, so they must be forward's to the bit."""

import contextlib

import pytest
import torch

import arcweld
from harness.calls import assert_accurate
from harness.ops.head import head_call


def large_logits_call(device, dtype, tokens, width=128):
    """Each row's largest logit is near 67, where a last bit is 8e-6. Its token is the target."""
    call = head_call(device, dtype, rows=(tokens,), width=width, vocab=1025, deviation=20.0, bias=False)
    return call.with_tensors(target=(call.tensors["hidden"] @ call.tensors["weight"].T).argmax(-1))


def with_gradients_for(call, tokens):
    upstream = torch.zeros_like(call.upstream)
    upstream[tokens] = call.upstream[tokens]
    return call.with_inputs(upstream_output=upstream)


# The batch, and its tokens that get a gradient. A batch's last tokens are a block of their own.
SUBSETS = {
    "one": (64, slice(5, 6)),
    "sixteen": (64, slice(0, 64, 4)),
    "nineteen": (64, slice(3, 22)),
    "the last block and some others": (260, slice(230, 260)),
    "all but two": (274, slice(2, 274)),
    "some of a few": (12, slice(4, 9)),
}


@pytest.mark.parametrize("subset", SUBSETS)
def test_accuracy_when_some_tokens_get_a_gradient(device, subset):
    tokens, reached = SUBSETS[subset]
    assert_accurate(with_gradients_for(large_logits_call(device, torch.float32, tokens), reached))


def test_accuracy_of_wide_rows(device):
    assert_accurate(large_logits_call(device, torch.float32, 1024, width=512))


def assert_probabilities_sum_to_one(call, in_backward=contextlib.nullcontext):
    """The bias's gradient is the logits', which sums to 0 only if they do."""
    hidden, weight, target = (call.tensors[name] for name in ("hidden", "weight", "target"))
    bias = torch.zeros(len(weight), device=weight.device, requires_grad=True)
    logp = arcweld.linear_logp(hidden, weight, target.roll(1), bias)
    with in_backward():
        (gradient,) = torch.autograd.grad(logp, bias, call.upstream)
    assert gradient.double().sum().abs() <= 5e-7 * call.upstream.norm()


@pytest.mark.parametrize("subset", SUBSETS)
def test_a_tokens_probabilities_sum_to_one(device, dtype, subset):
    tokens, reached = SUBSETS[subset]
    assert_probabilities_sum_to_one(with_gradients_for(large_logits_call(device, dtype, tokens), reached))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [12, 260])
def test_backward_may_run_on_the_other_back_end(tokens):
    call = large_logits_call("cuda", torch.bfloat16, tokens, width=1024)
    assert_probabilities_sum_to_one(call, arcweld.force_portable)
