"""The head's statistics, its loss and its kept buffer on a GPU, at the sizes of real models."""

from dataclasses import replace

import pytest
import torch

from harness.calls import assert_accurate, assert_same_bits, outputs_by_name, relative_error
from harness.ops.head import head_call, head_loss_call, head_stats_call
from harness.tokens import assert_right, peak_extra_bytes, with_temperatures

pytestmark = pytest.mark.unsanitized

MIB = 2**20
SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@SIXTEEN_BITS
@pytest.mark.parametrize(("tokens", "width", "vocab"), [(2500, 896, 50257), (33, 2048, 151_936), (200, 64, 300_007)])
def test_is_accurate_and_repeatable(gpu, dtype, tokens, width, vocab, recompute):
    sizes = {"rows": (tokens,), "width": width, "vocab": vocab}
    for call in (
        head_call(gpu, dtype, bias=False, **sizes),
        head_stats_call(gpu, dtype, **sizes).with_options(argmax=False),
        head_loss_call(gpu, dtype, reduction="none", **sizes).with_options(label_smoothing=0.1, z_loss=1e-3),
    ):
        call = call.with_options(recompute=recompute)
        results = assert_right(call)
        assert_same_bits(call.run(), results)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_token_has_the_same_bits_in_any_batch_and_mode(gpu, dtype, softcap):
    call = head_stats_call(gpu, dtype, rows=(8192,), width=512, vocab=100_003).with_options(softcap=softcap)
    call = with_temperatures(call) if softcap else call
    call.tensors["target"].clamp_(min=0)
    whole = outputs_by_name(call.forward())
    by_token = call.tensors.keys() - {"weight", "bias"}
    for first, count in [(0, 1), (8191, 1), (77, 64), (301, 65), (1001, 128), (4000, 129), (0, 8192)]:
        rows = slice(first, first + count)
        part = call.with_tensors(**{name: call.tensors[name][rows] for name in by_token})
        expected = {name: field[rows] for name, field in whole.items()}
        for recompute in (True, False, None):
            for tensors in (part.tensors, part.leaves()):
                stats = part.function(**tensors, **part.options, recompute=recompute)
                assert_same_bits({name: field.detach() for name, field in outputs_by_name(stats).items()}, expected)


@pytest.mark.parametrize("make", [head_call, head_stats_call, head_loss_call])
def test_memory_stays_within_its_bounds(gpu, make):
    tokens, width, vocab = 4096, 1024, 151_936
    call = make(gpu, rows=(tokens,), width=width, vocab=vocab, bias=False).with_options(recompute=True)
    kept = call.with_options(recompute=False)
    hidden_bytes, weight_bytes, buffer_bytes = 2 * tokens * width, 2 * vocab * width, 1.05 * 2 * tokens * vocab
    forward_bytes = 4096 * tokens + hidden_bytes
    backward_bytes = hidden_bytes + 6 * tokens * width + 160 * MIB

    def forward_with_gradients(call):
        return peak_extra_bytes(lambda: call.function(**call.leaves(), **call.options))

    assert forward_with_gradients(call) <= forward_bytes
    assert peak_extra_bytes(call.run) <= backward_bytes + weight_bytes

    assert forward_with_gradients(kept) <= forward_bytes + buffer_bytes
    assert peak_extra_bytes(kept.run) <= backward_bytes + weight_bytes + buffer_bytes
    assert peak_extra_bytes(replace(kept, differentiable=("hidden",)).run) <= backward_bytes + buffer_bytes

    assert peak_extra_bytes(kept.forward) <= forward_bytes
    with torch.no_grad():
        assert forward_with_gradients(kept) <= forward_bytes


@pytest.mark.parametrize("trained", [("hidden", "weight"), ("hidden",)], ids=["trained", "frozen"])
@pytest.mark.parametrize("tokens", [7000, 20_000])
@pytest.mark.parametrize("make", [head_call, head_loss_call])
def test_memory_stops_growing_with_the_logits(gpu, make, tokens, trained):
    width, vocab = 1024, 151_936
    call = make(gpu, rows=(tokens,), width=width, vocab=vocab, bias=False)
    call = replace(call, differentiable=trained).with_options(recompute=None)
    gradient_bytes = sum(call.tensors[name].nbytes for name in trained)
    recomputing_bytes = gradient_bytes + 6 * tokens * width + max(160 * MIB, 16384 * tokens)
    assert peak_extra_bytes(call.run) <= recomputing_bytes + 4 * vocab * width + 1536 * MIB
    assert peak_extra_bytes(call.forward) <= 4096 * tokens + 2 * tokens * width


@pytest.mark.parametrize("tokens", [3000, 12_345], ids=["whole", "in chunks"])
def test_three_products_give_the_gradients_of_four(gpu, tokens):
    call = head_loss_call(gpu, rows=(tokens,), width=512, vocab=151_936, bias=False, seed=1)
    three, four = call.run(), call.with_options(recompute=True).run()
    assert torch.equal(three["output"], four["output"])
    for name in call.differentiable:
        assert relative_error(three[name], four[name].double()) < 2**-8


def test_backward_frees_the_kept_buffer(gpu):
    call = head_loss_call(gpu, rows=(1024,), vocab=32768).with_options(recompute=False)
    before, leaves = torch.cuda.memory_allocated(), call.leaves()
    loss = call.function(**leaves, **call.options)
    assert torch.cuda.memory_allocated() - before >= 64 * MIB
    # Held and counted, because autograd's own thread lets go of them a moment after it returns.
    results = call.differentiate(loss, leaves)
    assert torch.cuda.memory_allocated() - before - sum(result.nbytes for result in results.values()) < MIB


@pytest.mark.huge
def test_a_kept_buffer_of_more_than_2_to_the_31_elements(gpu):
    call = head_call(gpu, rows=(20_000,), width=64, vocab=131_072).with_options(recompute=False)
    call.upstream[:-300] = 0
    results = call.run()
    tail = call.with_tensors(hidden=call.tensors["hidden"][-300:], target=call.tensors["target"][-300:])
    tail = replace(tail, upstream=call.upstream[-300:])
    assert_accurate(tail, results | {name: results[name][-300:] for name in ("output", "hidden")})
