"""Eager calls that skip the declared ops, beside the same calls through them. The CPU has stand-in kernels."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import arcweld
from arcweld._dense.direct import admission, node
from harness import fused_stand_in
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import assert_same_bits, relative_error
from harness.ops import dense

BLOCKS = {
    "linear": dense.full_linear_call,
    "mlp": dense.full_mlp_call,
    "attention": partial(dense.full_attention_call, returns_x=True),
}


@pytest.fixture(params=["stand-in", pytest.param("hopper", marks=pytest.mark.gpu)])
def fused(request, monkeypatch):
    """A device whose calls are on the fused tier."""
    if request.param == "stand-in":
        fused_stand_in.install(monkeypatch)
        return torch.device("cpu")
    if arcweld.backend("cuda") != "hopper":
        pytest.skip("needs the Hopper back end")
    return torch.device("cuda")


@pytest.fixture(params=BLOCKS.values(), ids=BLOCKS)
def block(request, fused):
    return request.param(fused)


def by_ops():
    return mock.patch.object(admission, "has_kernels", return_value=False)


def run_noting_saves(call):
    saved, leaves = [], call.leaves()
    with saved_tensors_hooks(lambda x: saved.append((x.shape, x.dtype)) or x.detach(), lambda x: x):
        outputs = call.function(**leaves, **call.options)
    return call.differentiate(outputs, leaves), saved


def first_output(outputs):
    return next(iter(outputs.values())) if isinstance(outputs, dict) else outputs


def test_has_the_bits_of_the_ops_and_saves_what_they_do(fused, feature):
    call = feature[1](fused)
    results, saved = run_noting_saves(call)
    with by_ops():
        expected, expected_saved = run_noting_saves(call)
    assert_same_bits(results, expected)
    assert saved == expected_saved
    assert_accurate_among_neighbours(call, results)


@pytest.mark.parametrize("how", ["plainly", "frozen", "fp32 under autocast"])
@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
def test_a_usual_call_is_one_node_in_both_passes(fused, make, how):
    call = make(fused, torch.float32) if "fp32" in how else make(fused)
    call = dense.frozen(call) if how == "frozen" else call
    with torch.autocast(fused.type, torch.bfloat16, enabled="fp32" in how):
        with by_ops():
            expected = call.run()
        leaves = call.leaves()
        outputs = call.function(**leaves, **call.options)
        parents = [parent for parent, _ in first_output(outputs).grad_fn.next_functions if parent is not None]
        assert not any(parent.name().startswith(("Arcweld", "_Fork")) for parent in parents)
        assert first_output(outputs).grad_fn.name().startswith("ArcweldDirect")
        with mock.patch.object(node, "_differentiate_by_ops", side_effect=AssertionError):
            assert_same_bits(call.differentiate(outputs, leaves), expected)


def test_inference_has_the_bits_of_training(block):
    expected = first_output(block.function(**block.leaves(), **block.options))
    with torch.inference_mode():
        assert torch.equal(first_output(block.function(**block.leaves(), **block.options)), expected)


def strided_copies():
    return saved_tensors_hooks(lambda tensor: torch.stack([tensor.detach()] * 2, -1), lambda pair: pair[..., 0])


def test_the_gate_and_up_are_overwritten_unless_a_hook_holds_them(fused):
    call, held = dense.full_mlp_call(fused), []
    with saved_tensors_hooks(lambda x: held.append((x.detach(), x.clone())) or held[-1][0], lambda x: x):
        results = call.run()
    assert all(torch.equal(*pair) for pair in held)
    leaves = call.leaves()
    output = call.function(**leaves, **call.options)
    shape = (*output.shape[:-1], 2 * len(leaves["gate_weight"]))
    with mock.patch.object(torch, "empty_like", wraps=torch.empty_like) as allocate:
        assert_same_bits(call.differentiate(output, leaves), results)
    assert shape not in [each.args[0].shape for each in allocate.call_args_list]


@pytest.mark.parametrize("how", ["checkpointed", "offloaded"])
def test_nothing_but_the_results_outlives_a_forward_whose_saves_are_hooked(block, how):
    made, leaves, allocate = [], block.leaves(), torch.Tensor.new_empty

    def new_empty(*args, **kwargs):
        made.append(StorageWeakRef((tensor := allocate(*args, **kwargs)).untyped_storage()))
        return tensor

    function = partial(checkpoint, block.function, use_reentrant=False) if how == "checkpointed" else block.function
    with mock.patch.object(torch.Tensor, "new_empty", new_empty), strided_copies():
        outputs = function(**leaves, **block.options)
    assert sum(not each.expired() for each in made) == (3 if isinstance(outputs, dict) and "q" in outputs else 1)


def assert_agree(results, expected):
    """The ops may round a sum once more, or leave a strided weight to PyTorch."""
    for name, result in results.items():
        assert relative_error(result, expected[name]) <= torch.finfo(torch.bfloat16).eps, name


@pytest.mark.parametrize("how", ["watched", "from strided copies"])
@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["kept", "checkpointed"])
def test_an_unusual_backward_follows_a_direct_forward(block, how, is_checkpointed):
    function = partial(checkpoint, block.function, use_reentrant=False) if is_checkpointed else block.function
    leaves = block.leaves()
    with nullcontext() if how == "watched" else strided_copies():
        outputs = function(**leaves, **block.options)
    with FlopCounterMode(display=False) if how == "watched" else nullcontext():
        results = block.differentiate(outputs, leaves)
    assert_agree(results, block.run())


def test_compiled_autograd_follows_a_direct_forward(fused):
    call = dense.linear_call(fused)
    leaves = call.leaves()
    outputs = checkpoint(call.function, use_reentrant=False, **leaves)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        results = call.differentiate(outputs, leaves)
    assert_agree(results, call.run())


def test_a_second_derivative_raises(block):
    leaves = block.leaves()
    output = first_output(block.function(**leaves, **block.options))
    (grad_x,) = torch.autograd.grad(output.square().sum(), leaves["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad_x.square().sum().backward()
