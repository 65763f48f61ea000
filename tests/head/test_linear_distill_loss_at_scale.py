"""`linear_distill_loss` on a GPU, at the sizes of real models."""

from dataclasses import replace

import pytest
import torch

from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.ops.distill import DIVERGENCES, linear_distill_call
from harness.tokens import assert_right, peak_extra_bytes

pytestmark = [pytest.mark.unsanitized, pytest.mark.parametrize("kind", DIVERGENCES)]

MIB = 2**20


@pytest.mark.parametrize(("tokens", "width", "vocab"), [(2100, 896, 40_001), (33, 2048, 151_936)])
def test_is_accurate_and_repeatable(gpu, kind, tokens, width, vocab):
    sizes = {"rows": (tokens,), "width": width, "teacher_width": 1536, "vocab": vocab, "bias": tokens > 100}
    call = linear_distill_call(gpu, kind=kind, reduction="none", **sizes).with_options(entropy=True)
    for mode in (call.with_options(recompute=True), call):
        results = assert_right(mode)
        assert_same_bits(mode.run(), results)


@pytest.mark.parametrize("tokens", [3000, 9000], ids=["whole", "in chunks"])
def test_memory_stays_within_its_bounds(gpu, kind, tokens):
    width, vocab = 512, 151_936
    call = linear_distill_call(
        gpu, kind=kind, rows=(tokens,), width=width, teacher_width=width, vocab=vocab, bias=False
    )
    recomputing = call.with_options(recompute=True)
    forward_bytes = (4352 + 4 * width) * tokens
    backward_bytes = 2 * (tokens + vocab) * width + 8 * tokens * width + max(160 * MIB, 16384 * tokens) + 64 * tokens
    assert peak_extra_bytes(call.forward) <= forward_bytes
    assert peak_extra_bytes(recomputing.run) <= backward_bytes
    for trained in (call, replace(call, differentiable=("hidden",))):
        assert peak_extra_bytes(trained.run) <= backward_bytes + 4 * vocab * width + 1536 * MIB

    fewest, recomputed = call.run(), recomputing.run()
    assert torch.equal(fewest["loss"], recomputed["loss"])
    assert all(relative_error(fewest[name], recomputed[name].double()) < 2**-8 for name in call.differentiable)


@pytest.mark.huge
def test_a_kept_buffer_of_more_than_2_to_the_31_pairs(gpu, kind):
    call = linear_distill_call(gpu, kind=kind, reduction="none", rows=(20_000,), width=64, vocab=131_072, bias=False)
    call.upstream["loss"][:-300] = 0
    results = call.with_options(recompute=False).run()
    by_token = ("hidden", "teacher_hidden", "mask", "upstream_loss")
    tail = call.with_inputs(**{name: call.inputs()[name][-300:] for name in by_token})
    assert_accurate(tail, results | {name: results[name][-300:] for name in ("loss", "hidden")})
