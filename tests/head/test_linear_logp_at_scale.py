"""`linear_logp` on a GPU at the sizes of real models: many waves, chains and slabs."""

from dataclasses import replace

import pytest
import torch

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.head import head_call
from harness.tokens import peak_extra_bytes

MIB = 2**20


@pytest.mark.parametrize(
    ("tokens", "width", "vocab", "options"),
    [(2500, 896, 50257, {}), (5000, 64, 100_003, {"softcap": 30.0}), (300, 4096, 151_936, {})],
    ids=str,
)
def test_is_accurate_and_repeatable(gpu, dtype, tokens, width, vocab, options):
    call = head_call(gpu, dtype, rows=(tokens,), width=width, vocab=vocab).with_options(**options)
    results = call.run()
    truth = assert_accurate(call, results)
    assert (results["output"] - truth["output"]).abs().max() < 2e-4
    assert_same_bits(call.run(), results)


@pytest.mark.parametrize(
    ("tokens", "live", "width", "vocab"),
    [
        (1, 1, 200, 40_000),
        (130, 100, 200, 33_800),
        (700, 300, 200, 20_011),
        (300, 250, 200, 151_936),
        (9000, 3, 200, 3000),
        (2400, 2100, 2048, 4100),
    ],
    ids=str,
)
def test_the_last_tiles_share_out_the_vocabulary(gpu, recompute, tokens, live, width, vocab):
    """Their gradient is summed in parts, of which the last are empty at 33,800. A half-empty row of tiles is folded."""
    call = head_call(gpu, rows=(tokens,), width=width, vocab=vocab).with_options(recompute=recompute)
    call.tensors["target"][:live] = torch.arange(live) * 37 % vocab
    call.tensors["target"][live:] = -100
    results = call.run()
    assert_accurate(call, results)
    assert_same_bits(call.run(), results)


@pytest.mark.parametrize("vocab", [191, 32_000, 53_700, 151_936])
def test_a_last_wave_of_any_size_leaves_the_bits_alone(gpu, recompute, vocab):
    """Hopper deals a short last wave chain by chain. At this width, a second band of tiles starts at row 2,048."""
    call = head_call(gpu, rows=(2700,), width=4096, vocab=vocab).with_options(recompute=recompute)
    call.tensors["target"].clamp_(min=0)

    def only(rows):
        return call.with_tensors(hidden=call.tensors["hidden"][rows], target=call.tensors["target"][rows])

    streamed = torch.cat([only(slice(first, first + 64)).forward() for first in range(0, 2700, 64)])
    for tokens in range(65, 2700, 128):
        part = only(slice(tokens))
        assert torch.equal(part.function(**part.leaves(), **part.options), streamed[:tokens]), tokens


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(gpu, dtype, options):
    call = head_call(gpu, dtype, rows=(8192,), width=512, vocab=100_003).with_options(**options)
    whole = call.forward()
    for rows in (slice(0, 1), slice(8191, None), slice(77, 141), slice(3, 300), slice(1001, 4000), slice(5, None, 3)):
        part = call.with_tensors(hidden=call.tensors["hidden"][rows], target=call.tensors["target"][rows])
        assert torch.equal(part.forward(), whole[rows])
    assert torch.equal(call.run()["output"], whole)


@pytest.mark.huge
def test_a_weight_of_more_than_2_to_the_31_elements(gpu):
    vocab, allowed = 2**19 + 300, 200
    call = head_call(gpu, rows=(16,), width=4096, vocab=vocab)
    call.tensors["bias"][:-allowed] = -torch.inf
    call.tensors["target"].copy_(vocab - 1 - torch.arange(16))
    results = call.run()
    tail = call.with_tensors(
        weight=call.tensors["weight"][-allowed:],
        bias=call.tensors["bias"][-allowed:],
        target=call.tensors["target"] - (vocab - allowed),
    )
    assert not results["weight"][:-allowed].any()
    assert_accurate(tail, results | {name: results[name][-allowed:] for name in ("weight", "bias")})


@pytest.mark.parametrize("tokens", [4096, 20_000])
@pytest.mark.unsanitized
def test_memory_stays_within_its_bounds(gpu, tokens):
    width, vocab = 1024, 151_936
    call = head_call(gpu, rows=(tokens // 8, 9), width=width, vocab=vocab, bias=False)
    call = call.with_tensors(hidden=call.tensors["hidden"][:, :-1], target=call.tensors["target"][:, 1:])
    call = replace(call, upstream=call.upstream[:, 1:])
    hidden_bytes, weight_bytes = 2 * tokens * width, 2 * vocab * width
    scratch = 6 * tokens * width + max(160 * MIB, 16 * 1024 * tokens)

    assert peak_extra_bytes(call.forward) <= 4096 * tokens + hidden_bytes
    assert peak_extra_bytes(call.run) <= hidden_bytes + weight_bytes + scratch
    assert peak_extra_bytes(replace(call, differentiable=("hidden",)).run) <= hidden_bytes + scratch


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_switch_decides_which_kernel_runs():
    if arcweld.backend("cuda") != "hopper":
        pytest.skip("needs the Hopper back end")

    def gemm_kernels(call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call.run()
            torch.cuda.synchronize()
        names = [event.name for event in profile.events() if "gemm_kernel" in event.name]
        return ["hopper" if "sm90::gemm_kernel" in name else "portable" for name in names]

    assert gemm_kernels(head_call("cuda")) == ["hopper"] * 4
    assert gemm_kernels(replace(head_call("cuda"), differentiable=("hidden",))) == ["hopper"] * 3
    assert gemm_kernels(head_call("cuda", torch.float32)) == ["portable"] * 4
    assert gemm_kernels(head_call("cuda", width=70)) == ["portable"] * 4
    with arcweld.force_portable():
        assert gemm_kernels(head_call("cuda")) == ["portable"] * 4
