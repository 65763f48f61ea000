"""`recompute=None`: which products run, and the gradients that forward makes ahead of time."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import arcweld
from arcweld._head import ops
from harness.calls import assert_accurate, assert_same_bits
from harness.ops.head import frozen, head_call, head_loss_call, head_stats_call, in_chunks, short_of_memory
from harness.tokens import IGNORED, with_temperatures


def loss_call(device, dtype=torch.bfloat16, **sizes):
    return head_loss_call(device, dtype, bias=False, **sizes)


def frozen_logp_call(device, dtype=torch.bfloat16, **sizes):
    return frozen(head_call(device, dtype, bias=False, **sizes))


# In bf16 on a GPU, each of these keeps its logits as their own gradient.
AHEAD_OF_TIME = {
    "whole": loss_call,
    "in chunks": lambda *args, **sizes: in_chunks(loss_call(*args, **sizes)),
    "frozen": frozen_logp_call,
    "frozen, in chunks": lambda *args, **sizes: in_chunks(frozen_logp_call(*args, **sizes)),
}


@pytest.fixture(params=AHEAD_OF_TIME)
def make(request):
    return AHEAD_OF_TIME[request.param]


def rows_kept(call):
    """By each call of backward's kernels."""
    with mock.patch.object(ops, "call_native", wraps=ops.call_native) as native:
        results = call.run()
    assert_accurate(call, results)
    return [0 if args["kept_logits"] is None else len(args["kept_logits"]) for (_, args), _ in native.call_args_list]


def recomputes(call):
    return 0 in rows_kept(call)


def test_a_reduced_loss_or_a_frozen_weight_never_recomputes(device, dtype, make):
    assert not recomputes(make(device, dtype, seed=1))


def test_a_trained_weight_recomputes_for_each_token_only_if_the_logits_do_not_fit(device):
    call = head_call(device).with_options(recompute=None)
    assert not recomputes(call)
    assert recomputes(in_chunks(call))


def test_a_frozen_weight_recomputes_only_for_a_further_gradient_whose_logits_do_not_fit(device):
    assert not recomputes(frozen(head_stats_call(device)))
    assert not recomputes(in_chunks(frozen(with_temperatures(head_stats_call(device, through=("logp",))))))
    assert recomputes(in_chunks(frozen(head_stats_call(device))))


@pytest.mark.parametrize("recompute", [None, False])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_no_more_logits_are_held_than_asked(device, is_frozen, recompute):
    call = loss_call(device).with_options(recompute=recompute)
    call = frozen(call) if is_frozen else call
    assert rows_kept(call.with_options(max_kept_tokens=150)) == [150]
    assert rows_kept(call.with_options(max_kept_tokens=64)) == [50, 50, 50]


def test_a_loss_for_each_token_recomputes_beyond_the_tokens_that_it_may_keep(device):
    assert recomputes(loss_call(device, reduction="none").with_options(max_kept_tokens=149))


def test_a_bad_number_of_kept_tokens():
    with pytest.raises(ValueError, match="max_kept_tokens must be positive, but is 0"):
        loss_call("cpu").with_options(max_kept_tokens=0).run()
    with pytest.raises(TypeError, match="max_kept_tokens must be an integer or None, but is float"):
        loss_call("cpu").with_options(max_kept_tokens=64.0).run()


def test_a_float32_bias_keeps_its_accuracy_on_flat_logits(device):
    call = head_loss_call(device, torch.float16, deviation=0.01)
    assert_accurate(call.with_tensors(bias=call.tensors["bias"].float()))


@pytest.mark.parametrize("deviation", [0.01, 12.0, 300.0])
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_a_target_may_be_any_distance_below_the_maximum(device, make, deviation, softcap):
    assert_accurate(make(device, deviation=deviation).with_options(softcap=softcap))


@pytest.mark.parametrize("shift", [-200, 200])
def test_shifted_logits_and_a_banned_target(device, make, shift):
    call = make(device)
    bias = torch.full((517,), float(shift), device=device)
    call.tensors["target"].clamp_(max=499)
    assert_accurate(call.with_tensors(bias=bias))

    bias[500:], call.tensors["target"][0, 0] = -math.inf, 510
    results = call.with_tensors(bias=bias).run()
    recomputed = call.with_tensors(bias=bias).with_options(recompute=True).run()
    assert results.pop("output").isinf().any()
    for name, gradient in results.items():
        torch.testing.assert_close(gradient, recomputed[name], rtol=0.02, atol=0.02 * recomputed[name].abs().max())


def test_a_z_loss_that_cancels_the_other_tokens_gradient(device):
    """At lse = -1 / (2 * z_loss), only the target's logit has a gradient."""
    call = loss_call(device, deviation=0.0, vocab=512).with_options(z_loss=0.125)
    call = call.with_tensors(bias=torch.full((512,), -4 - math.log(512), device=device))
    assert_accurate(replace(call, differentiable=("weight",)))


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_any_upstream_gradient(device, make, scale):
    call = make(device)
    expected = {name: result * (1 if name == "output" else scale) for name, result in call.run().items()}
    assert_same_bits(replace(call, upstream=call.upstream * scale).run(), expected)


def test_a_nan_shows_unless_its_upstream_gradient_is_0(device, make):
    call = make(device)
    call.tensors["hidden"][1, 5] = math.nan
    results = call.run()
    assert results["hidden"][1, 5].isnan().all()
    assert results["hidden"].isnan().any(-1).sum() == 1
    assert all(results[name].isnan().any() for name in call.differentiable)

    results = replace(call, upstream=call.upstream * 0).run()
    assert not any(results[name].any() for name in call.differentiable)


@pytest.mark.parametrize("live", [0, 1, 40])
def test_chunks_with_no_live_token(device, live):
    call = in_chunks(head_loss_call(device))
    call.tensors["target"].view(-1)[: 150 - live] = IGNORED
    assert_accurate(call)


def test_a_second_backward_gives_the_same_bits(device, make):
    call = make(device, seed=1)
    leaves = call.leaves()
    output = call.function(**leaves, **call.options)
    assert_same_bits(call.differentiate(output, leaves, retain_graph=True), call.differentiate(output, leaves))


def test_chunks_take_a_slice_and_leave_the_results_as_they_are(gpu):
    call = with_temperatures(head_stats_call(gpu, through=("logp",)))
    call = frozen(call.map(lambda tensor: tensor[:, 1:] if tensor.shape[:2] == (3, 50) else tensor))
    results, whole = in_chunks(call).run(), call.run()
    assert_accurate(call, results)
    del results["hidden"], whole["hidden"]
    assert_same_bits(results, whole)


def test_an_error_speaks_of_the_whole_call_and_not_of_a_chunk():
    call = in_chunks(loss_call("cpu"))
    with pytest.raises(ValueError, match=r"target must have shape .*\[3, 50\].* but has shape \[50, 3\]"):
        call.with_tensors(target=call.tensors["target"].T).run()
    with pytest.raises(ValueError, match="divisor must be positive"):
        call.with_options(divisor=-1.0).run()

    call.tensors["target"][2, 40] = 517
    with pytest.raises(IndexError) as whole:
        call.with_options(recompute=True).run()
    with pytest.raises(IndexError) as chunked:
        call.run()
    assert str(chunked.value) == str(whole.value)


@pytest.mark.unsanitized
def test_chunks_compile_for_any_number_of_tokens(device):
    compiled = torch.compile(arcweld.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    with short_of_memory():
        for tokens in (150, 301):
            call = loss_call(device, rows=(tokens,), seed=1)
            assert_same_bits(call.run(compiled), call.run())


@pytest.mark.unsanitized
def test_chunks_run_in_a_cuda_graph(gpu):
    call = in_chunks(loss_call(gpu, seed=1))
    expected, graph = call.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    graph.replay()
    assert_same_bits(results, expected)
