"""The ops on logits on a GPU at the sizes of real models and beyond: whole clusters, and rows that none can hold."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.calls import assert_accurate, assert_same_bits, outputs_by_name
from harness.layouts import LAYOUTS
from harness.ops.loss import cross_entropy_call, distill_call, stats_call
from harness.tokens import IGNORED, assert_keeps_fp32_accuracy, peak_extra_bytes

# In fp32, 111,000 and 165,000 columns take clusters of 11 and 15 blocks.
VOCABS = [50_257, 65_536, 111_000, 131_072, 131_073, 151_936, 165_000, 262_143, 262_144, 262_145, 1_000_003]
with_or_without_teacher = pytest.mark.parametrize("make", [cross_entropy_call, distill_call])


@with_or_without_teacher
@pytest.mark.parametrize("vocab", VOCABS)
def test_any_length_in_one_pass_and_in_two(gpu, dtype, make, vocab):
    for seed in (0, 1):
        assert_accurate(make(gpu, dtype, rows=(9,), vocab=vocab, reduction="sum", seed=seed))


@pytest.mark.parametrize("vocab", [151_936, 300_007])
def test_every_op_keeps_its_accuracy(gpu, make_unreduced, vocab):
    call = make_unreduced(gpu, rows=(9,), vocab=vocab)
    results = call.run()
    truth = assert_accurate(call, results)
    assert_keeps_fp32_accuracy(call, results, truth)


@pytest.mark.unsanitized
@pytest.mark.parametrize("vocab", [32_768, 50_257, 151_936])
def test_many_waves_of_rows_are_accurate_and_repeatable(gpu, make_loss, vocab):
    call = make_loss(gpu, rows=(2**26 // vocab,), vocab=vocab)
    name, masked = ("mask", False) if "mask" in call.tensors else ("target", IGNORED)
    call.tensors[name][100:200] = masked
    results = call.run()
    assert_accurate(call, results)
    assert_same_bits(call.run(), results)


@with_or_without_teacher
@pytest.mark.parametrize("layout", ["odd row stride", "every other element", "odd start"])
def test_a_long_row_has_the_same_bits_in_any_layout(gpu, make, layout):
    call = make(gpu, rows=(9,), vocab=100_000)
    expected = call.run()
    for name in call.tensors.keys() & {"logits", "teacher"}:
        assert_same_bits(call.with_tensors(**{name: LAYOUTS[layout](call.tensors[name])}).run(), expected)


@pytest.mark.unsanitized
def test_threads_with_rows_of_different_lengths(gpu):
    """They launch one kernel with different amounts of shared memory."""
    calls = [distill_call(gpu, rows=(2,), vocab=vocab) for vocab in (5000, 170_000, 262_144, 500_000)]
    expected = [call.run() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for results, alone in zip(pool.map(lambda call: call.run(), calls * 50), expected * 50, strict=True):
            assert_same_bits(results, alone)


@pytest.mark.unsanitized
@pytest.mark.parametrize("vocab", [1000, 50_257])
def test_a_token_has_the_same_bits_in_any_batch_and_mode(gpu, dtype, vocab):
    call = stats_call(gpu, dtype, rows=(8192,), vocab=vocab)
    whole = outputs_by_name(call.forward())
    for first, count in [(0, 1), (8191, 1), (77, 64), (301, 65), (1001, 128), (4000, 129), (0, 8192)]:
        part = call.map(lambda tensor, rows=slice(first, first + count): tensor[rows].clone())
        expected = {name: field[first : first + count] for name, field in whole.items()}
        assert_same_bits(outputs_by_name(part.forward()), expected)
        with_gradients = part.run()
        assert_same_bits({name: with_gradients[name] for name in whole}, expected)


@pytest.mark.unsanitized
@pytest.mark.parametrize("seed", [0, 1], ids=["upstream 1", "another upstream"])
def test_the_gradient_is_the_only_large_buffer(gpu, make_loss, seed):
    call = make_loss(gpu, rows=(8, 65), vocab=32_768, seed=seed)
    call = call.map(lambda tensor: tensor[:, :-1] if tensor.ndim > 1 else tensor)
    small = 1024 * 512
    assert peak_extra_bytes(call.forward) <= small
    with torch.no_grad():
        assert peak_extra_bytes(lambda: call.function(**call.leaves(), **call.options)) <= small
    assert peak_extra_bytes(call.run) <= 2 * call.tensors["logits"].numel() + small
