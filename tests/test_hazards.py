"""Inputs that break kernel libraries, on every op and every back end."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.guards import run_on_poisoned_memory
from harness.layouts import LAYOUTS, contiguous_copy
from harness.ops import OPS


@pytest.fixture(params=OPS, ids=lambda op: op.name)
def op(request):
    return request.param


@pytest.fixture(params=[op for op in OPS if op.is_for_training], ids=lambda op: op.name)
def training_op(request):
    return request.param


def test_is_accurate(op, device, dtype):
    call = op.make(device, dtype)
    assert bool(call.differentiable) == op.is_for_training
    op.judge(call, call.run())


def test_ignores_what_new_memory_held(op, device, dtype):
    call = op.make(device, dtype)
    assert_same_bits(run_on_poisoned_memory(call), call.run())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_layout(op, device, dtype, layout):
    call = op.make(device, dtype)
    for name, tensor in call.inputs().items():
        if tensor.ndim == 0 or (name in call.written and layout.startswith("stride 0")):
            continue
        awkward = call.with_inputs(**{name: LAYOUTS[layout](tensor)})
        if op.is_composed:
            plain = awkward.map(contiguous_copy).run()
            for key, result in awkward.run().items():
                assert relative_error(result, plain[key].double()) < max(1e-5, 4 * torch.finfo(dtype).eps), (name, key)
        elif device.type == "cuda" and name in op.layout_picks_kernel:
            # Rows that are all alike have no true gradient to measure an error against, so compare like with like.
            plain = awkward.map(contiguous_copy).run()
            for key, result in awkward.run().items():
                tolerance = 4 * torch.finfo(result.dtype).eps if result.dtype.itemsize == 2 else 1e-5
                torch.testing.assert_close(result, plain[key], rtol=tolerance, atol=tolerance)
        else:
            assert_same_bits(awkward.run(), awkward.map(contiguous_copy).run())


def test_takes_slices_of_a_collectives_result(op, device):
    def wrap(tensor):
        """A wrapper has no memory, so the address of its slice is a small number."""
        return AsyncCollectiveTensor(torch.stack([tensor, tensor]))[1]

    call = op.make(device)
    expected = call.run()
    for name, tensor in call.inputs().items():
        wrapped = call.map(torch.clone).with_inputs(**{name: wrap(tensor)})
        results = replace(wrapped, written=()).run() | {key: wrapped.tensors[key] for key in call.written}
        assert_same_bits({key: result.clone() for key, result in results.items()}, expected)


def test_takes_lazily_negated_views(op, device):
    call = op.make(device)
    negated = call.map(lambda tensor: torch._neg_view(-tensor) if tensor.is_floating_point() else tensor.clone())
    results = replace(negated, written=()).run() | {name: negated.tensors[name] for name in call.written}
    assert_same_bits({name: result.resolve_neg() for name, result in results.items()}, call.run())


def test_takes_a_gradient_of_zeros_that_has_no_memory(training_op, device):
    call = training_op.make(device)
    zeros = {name: torch.zeros_like(gradient) for name, gradient in call.upstreams().items()}
    lazy = {name: torch._efficientzerotensor(z.shape, dtype=z.dtype, device=device) for name, z in zeros.items()}
    assert_same_bits(call.with_inputs(**lazy).run(), call.with_inputs(**zeros).run())


def test_refuses_a_forward_mode_derivative(op, device):
    call = op.make(device).map(torch.clone)
    floats = [name for name, tensor in call.tensors.items() if tensor.is_floating_point()]
    for name in call.differentiable or floats:
        primal, tangent = call.tensors[name], torch.ones_like(call.tensors[name])
        with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
            torch.func.jvp(lambda x, name=name: call.with_tensors(**{name: x}).forward(), (primal,), (tangent,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
            call.with_tensors(**{name: forward_ad.make_dual(primal, tangent)}).forward()


def test_runs_beside_the_tangents_of_other_tensors(op, device):
    call = op.make(device)
    with forward_ad.dual_level():
        results = call.run()
    assert_same_bits(results, call.run())


def test_a_slice_passes_its_gradient_on(training_op, device):
    call = training_op.make(device, rows=(3, 9))
    leaves = call.leaves()
    by_row = training_op.inputs_by_row(call.with_tensors(**leaves))
    sliced = call.with_tensors(**leaves).with_inputs(**{name: tensor[:, :-1] for name, tensor in by_row.items()})
    results = sliced.differentiate(sliced.forward(), leaves)

    expected = sliced.map(contiguous_copy).run()
    for name in by_row.keys() & call.differentiable:
        assert torch.equal(results[name][:, :-1], expected[name])
        assert not results[name][:, -1].any()


def test_leaves_its_inputs_alone(op, device, dtype):
    call = op.make(device, dtype)
    before = call.map(torch.clone)
    call.run()
    assert_same_bits(call.inputs(), before.inputs())


@pytest.mark.huge
def test_reaches_past_2_to_the_31_elements(op, gpu):
    call = op.make(gpu, **op.huge)
    assert max(tensor.numel() for tensor in op.inputs_by_row(call).values()) > 2**31
    last = {name: tensor[-1:] for name, tensor in op.inputs_by_row(call).items()}
    alone, together = call.with_inputs(**last).map(contiguous_copy).run(), call.run()
    is_fused = arcweld.backend(gpu) == "hopper"
    for name in {name for name, result in alone.items() if result.ndim} - set(op.results_not_by_row):
        assert alone[name].any()
        # Neither gradients nor PyTorch's products are batch-invariant.
        if name in call.differentiable or (op.is_composed and not is_fused):
            assert relative_error(together[name][-1:], alone[name].double()) < torch.finfo(alone[name].dtype).eps
        else:
            torch.testing.assert_close(together[name][-1:], alone[name], rtol=0, atol=0)


def test_zero_rows_and_one(op, device, dtype):
    for rows in [(0,), (1,), *([(2, 0), ()] if op.any_leading_dimensions else [])]:
        call = op.make(device, dtype, rows=rows)
        op.judge(call, run_on_poisoned_memory(call))


def test_sizes_around_each_tile_edge(op, device, dtype):
    for name, edges in op.tile_edges.items():
        offsets = {sign * step for step in op.size_steps.get(name, (1,)) for sign in (-1, 0, 1)}
        for size in (edge + offset for edge in edges for offset in offsets):
            call = op.make(device, dtype, **{name: (size,) if name == "rows" else size})
            op.judge(call, run_on_poisoned_memory(call))


@pytest.mark.unsanitized
def test_a_graph_follows_its_inputs(op, gpu, dtype):
    call, changed = op.make(gpu, dtype), op.make(gpu, dtype, seed=1).map(lambda tensor: tensor.flip(0))
    expected = changed.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = call.run()
    for name, tensor in call.inputs().items():
        tensor.copy_(changed.inputs()[name])
    graph.replay()
    assert_same_bits(results, expected)


def test_runs_on_the_current_stream_behind_a_slow_producer(op, gpu):
    call = op.make(gpu)
    expected = call.run()
    late = call.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for name, tensor in late.inputs().items():
            tensor.copy_(call.inputs()[name])
        results = late.run()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_a_second_call_has_the_same_bits_and_spares_the_first(op, device, dtype):
    call = op.make(device, dtype)
    first = call.run()
    kept = {name: result.clone() for name, result in first.items()}
    op.make(device, dtype, seed=1).run()
    assert_same_bits(call.run(), kept)
    assert_same_bits(first, kept)


@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_follows_autocast(training_op, device, autocast_dtype):
    # Values that the cast doesn't round, since rounding could change an argmax.
    call = training_op.make(device, autocast_dtype).map(lambda x: x.float() if x.is_floating_point() else x)
    with torch.autocast(device.type, autocast_dtype):
        results = call.run()
        assert_accurate(call, results)
    assert {results[name].dtype for name in call.differentiable} == {torch.float32}
    uncast = call.run()
    assert all(torch.equal(results[name], uncast[name]) for name in results) == (not training_op.parameters)


@pytest.mark.unsanitized  # racecheck loses track of launches from several threads.
def test_several_threads_at_once(op, device):
    calls = [op.make(device, seed=seed) for seed in range(4)] * 4
    expected = [call.run() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for results, alone in zip(pool.map(lambda call: call.run(), calls), expected, strict=True):
            assert_same_bits(results, alone)


def test_gives_any_one_gradient_alone(training_op, device):
    call = training_op.make(device)
    everything = call.run()
    for name in call.differentiable:
        alone = replace(call, differentiable=(name,)).run()
        assert_same_bits(alone, {key: everything[key] for key in alone})


def test_survives_a_retained_graph_and_checkpointing(training_op, device):
    call = training_op.make(device)
    expected = call.run()
    assert_same_bits(call.run(partial(checkpoint, call.function, use_reentrant=False)), expected)

    leaves = call.leaves()
    output = call.function(**leaves, **call.options)
    for _ in range(2):
        results = call.differentiate(output, leaves, retain_graph=True)
        assert_same_bits(results, expected)
        for name in call.differentiable:
            results[name].fill_(torch.nan)  # A gradient is the caller's to change.


@pytest.mark.unsanitized
def test_compiles_whole_with_dynamic_shapes(op, device):
    torch.compiler.reset()
    first, second = op.make(device, rows=(13,)), op.make(device, rows=(21,))
    compiled = torch.compile(first.function, fullgraph=True, dynamic=True)
    assert_same_bits(first.run(compiled), first.run())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(second.run(compiled), second.run())
