"""`rotary_` under autograd and `torch.compile`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import arcweld
from harness.calls import assert_same_bits
from harness.ops.rotary import rotary_call


def of_a_result(x, **angles):
    return arcweld.rotary_(x.clone(), **angles)


def of_a_transpose(x, **angles):
    heads_first = x.transpose(1, 2).contiguous()
    arcweld.rotary_(heads_first.transpose(1, 2), **angles)
    return heads_first.transpose(1, 2)


def of_two_slices(x, **angles):
    packed = x.clone()
    first, second = packed[:, :, :2], packed[:, :, 2:]
    arcweld.rotary_(first, **angles)
    arcweld.rotary_(second, **angles)
    return packed


each_use = pytest.mark.parametrize("use", [of_a_result, of_a_transpose, of_two_slices])


@each_use
def test_has_the_gradient_of_rotary_and_spares_the_incoming_one(device, use):
    call = rotary_call(device, table_rows=7)
    expected, upstream = call.run(), call.upstream.clone()
    assert_same_bits(call.run(use), expected)
    assert_same_bits(call.run(partial(checkpoint, use, use_reentrant=False)), expected)
    assert torch.equal(call.upstream, upstream)


@each_use
@pytest.mark.unsanitized
def test_compiles_whole_with_its_gradient(device, use):
    torch.compiler.reset()
    # The C++ that Inductor would write for the copies takes long to build.
    backend = "aot_eager" if device.type == "cpu" else "inductor"
    compiled = torch.compile(use, fullgraph=True, dynamic=True, backend=backend)
    call = rotary_call(device, table_rows=7)
    assert_same_bits(call.run(compiled), call.run())


@pytest.mark.unsanitized
@pytest.mark.parametrize("heads", [slice(None), slice(1, 3)], ids=["whole", "slice"])
def test_a_compiled_call_writes_its_input_and_extends_its_history(heads):
    def through(rotary_):
        def function(x, **angles):
            packed = x.clone()
            rotary_(packed[:, :, heads], **angles)
            return packed

        return function

    torch.compiler.reset()
    compiled = torch.compile(arcweld.rotary_, fullgraph=True, backend="aot_eager")
    call = rotary_call("cpu")
    assert_same_bits(call.run(through(compiled)), call.run(through(arcweld.rotary_)))


def test_autograd_notices_the_write(device):
    x, cos, sin = rotary_call(device).tensors.values()
    weight = torch.ones_like(x, requires_grad=True)
    for saved in (x, weight * x):
        product = weight * saved
        arcweld.rotary_(saved[:, :, :1], cos, sin)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        (lambda leaf: leaf, "must not be a leaf"),
        (lambda leaf: leaf[:, :, :2], "must not be a leaf"),
        (lambda leaf: leaf.clone().chunk(3, dim=2)[0], "split, chunk or unbind"),
    ],
)
def test_refuses_what_pytorch_refuses_before_writing(select, cause):
    leaf, cos, sin = rotary_call("cpu").leaves().values()
    with pytest.raises(RuntimeError, match=r"inplace|in-place"):
        select(leaf).mul_(1)
    x = select(leaf)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match=cause):
        arcweld.rotary_(x, cos, sin)
    assert torch.equal(x.detach(), before)


def test_takes_a_leaf_with_gradients_off():
    call = rotary_call("cpu")
    expected, leaves = call.forward(), call.leaves()
    with torch.no_grad():
        assert torch.equal(arcweld.rotary_(**leaves), expected)
    assert leaves["x"].is_leaf


def test_a_refused_call_leaves_no_history():
    leaf, cos, sin = rotary_call("cpu").leaves().values()
    x = leaf.clone()
    history = x.grad_fn
    with pytest.raises(ValueError, match="cos must have shape"):
        arcweld.rotary_(x, cos[:, 1:], sin[:, 1:])
    assert x.grad_fn is history


@pytest.mark.parametrize("function", [arcweld.rotary, of_a_result])
def test_the_tables_get_no_gradient(function):
    leaves = replace(rotary_call("cpu"), differentiable=("cos", "sin")).leaves()
    assert not function(**leaves).requires_grad


def test_a_table_left_on_the_meta_device_is_named():
    table = torch.ones(3, 4)
    with pytest.raises(ValueError, match="rotary_: sin must be on cpu like x, but is on meta"):
        arcweld.rotary_(torch.ones(3, 2, 8), table, table.to("meta"))
