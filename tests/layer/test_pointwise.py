import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from arcweld import reference
from harness.calls import bits
from harness.normals import FLOATS, Normals

WRITERS = {
    "copy_": lambda out: arcweld.copy_(out, torch.ones(out.shape, device=out.device)),
    "fill_": lambda out: arcweld.fill_(out, 1),
    "add": lambda out: arcweld.add(*torch.ones(2, *out.shape, device=out.device), out=out),
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.mark.parametrize("start", [0, 4, 1])
def test_every_mix_of_dtypes_rounds_once(start, device):
    values = Normals(device, torch.float32, 0)(3, 4099)
    for dtypes in product(FLOATS, repeat=3):
        a, b, out = (row.to(dtype, copy=True)[start:] for row, dtype in zip(values, dtypes, strict=True))
        assert arcweld.add(a, b, out=out) is out
        assert torch.equal(out, (a.float() + b.float()).to(out.dtype))
        assert arcweld.copy_(out, a) is out
        assert torch.equal(out, a.to(out.dtype))
        torch.testing.assert_close(arcweld.add(a, b), a + b, rtol=0, atol=0)


@pytest.mark.parametrize("source", FLOATS[:2], ids=str)
def test_copies_every_16_bit_value(source, device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(source)
    out = arcweld.copy_(torch.empty_like(x, dtype=dtype), x)
    assert torch.equal(out.isnan(), x.isnan())
    assert torch.equal(bits(out[~x.isnan()]), bits(x[~x.isnan()].to(dtype)))


@pytest.mark.parametrize("value", [0, -0.0, 3, True, 0.1, 1e-40, 1e5, -1e300, math.inf, math.nan])
def test_fills_with_the_rounded_value(value, device, dtype):
    out = torch.ones(19, dtype=dtype, device=device)
    assert arcweld.fill_(out, value) is out
    expected = torch.full((19,), value, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert math.isnan(value) or torch.equal(bits(out).cpu(), bits(expected))


@st.composite
def views(draw, shape):
    """A shape to allocate, and the function that takes a view of `shape` from that."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [(draw(st.sampled_from([0, 0, 1, 4, 8])), draw(st.sampled_from([1, 1, 2]))) for _ in shape]
    whole = [start + shape[axis] * step for axis, (start, step) in zip(order, cuts, strict=True)]
    index = tuple(slice(start, None, step) for start, step in cuts)
    return whole, lambda buffer: buffer[index].permute([order.index(axis) for axis in range(len(shape))])


@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 8, 12]), min_size=1, max_size=4))
def test_any_views_write_their_own_elements_and_no_others(data, shape, device):
    normal = Normals(device, torch.bfloat16, 0)
    (a_shape, a_of), (out_shape, out_of) = data.draw(views(shape)), data.draw(views(shape))
    a, b, buffer = a_of(normal(*a_shape)), normal(*shape), normal(*out_shape)
    expected = buffer.clone()
    reference.add(a, b, out=out_of(expected))
    arcweld.add(a, b, out=out_of(buffer))
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0), (2, 0, 1)])
def test_copies_a_permuted_tensor(order, device, dtype):
    x = Normals(device, dtype, 0)(32, 37, 70).permute(order)
    assert torch.equal(arcweld.copy_(x.new_empty(x.shape), x), x)


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_converts_and_adds_layouts_that_span_many_tasks(source, device, dtype):
    x = Normals(device, source, 0)(70, 2100)
    for view in (x.T, x[:, :1100], x[:, ::2], x.view(-1, 4)[:, :3], x[:, :1].expand(70, 1030), x.view(7, -1).T):
        out = arcweld.copy_(view.new_empty(view.shape, dtype=dtype), view)
        assert torch.equal(out, view.to(dtype))
        expected = (view.float() + out.float()).to(dtype)
        assert torch.equal(arcweld.add(view, out, out=out), expected)


def test_eight_dimensions_that_do_not_merge(device, dtype):
    x = Normals(device, dtype, 0)(*[3] * 7, 16)[(*[slice(2)] * 7, slice(8))]
    assert torch.equal(arcweld.copy_(x.new_empty(x.shape), x), x)


@pytest.mark.huge
def test_every_part_of_a_tensor_beyond_2_gib_is_written(gpu):
    x = Normals(gpu, torch.float32, 0)(2**15 + 3, 2**15 + 8)
    for view in (x, x[:, 1:], x.T, x[::4097, :9]):
        out = arcweld.copy_(view.new_full(view.shape, math.nan, dtype=torch.bfloat16), view)
        assert torch.equal(out, view.bfloat16())


small_strides = st.tuples(*[st.integers(0, 12)] * 3)


@given(st.tuples(*[st.integers(1, 3)] * 3), small_strides, small_strides, st.integers(0, 12))
def test_refuses_exactly_the_views_that_overlap(shape, out_strides, x_strides, x_start):
    buffer = torch.arange(100.0)
    out, x = buffer.as_strided(shape, out_strides, 6), buffer.as_strided(shape, x_strides, x_start)
    written, read = out.flatten().tolist(), x.flatten().tolist()
    if len(set(written)) < len(written):
        with pytest.raises(ValueError, match="out must not overlap itself"):
            arcweld.copy_(out, x)
    elif written != read and set(written) & set(read):
        with pytest.raises(ValueError, match="x must be out itself or not overlap it"):
            arcweld.copy_(out, x)
    else:
        assert arcweld.copy_(out, x).flatten().tolist() == read


def test_refuses_an_output_that_overlaps_itself(write, device):
    buffer = torch.zeros(12, device=device)
    for out in (buffer.expand(2, 12), buffer.unfold(0, 4, 2)):
        with pytest.raises(ValueError, match="out must not overlap itself, but has shape"):
            write(out)
    assert not buffer.any()


def test_an_input_may_be_the_output_or_lie_between_its_elements(device, dtype):
    x = Normals(device, dtype, 0)(300, 48)
    for a, b in [(x, x), (x[:, :24], x[:, 24:]), (x[:, ::2], x[:, 1::2]), (x[::2], x[1::2])]:
        expected = a + b
        assert torch.equal(arcweld.add(a, b, out=a), expected)


def test_refuses_an_input_that_partly_overlaps_the_output(device):
    x = torch.ones(8, 8, device=device)
    for out, b in [(x[1:], x[:-1]), (x, x.T), (x, x[0].expand(8, 8)), (x[0], x[0].view(torch.float16)[:8])]:
        with pytest.raises(ValueError, match="add: b must be out itself or not overlap it"):
            arcweld.add(out, b, out=out)
    assert (x == 1).all()


def test_autograd_notices_the_write(write, device):
    weight, saved = torch.ones(4, device=device, requires_grad=True), torch.zeros(4, device=device)
    loss = (weight * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_is_written_only_without_grad(write, device):
    parameter = torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"out must not require grad outside torch\.no_grad"):
        write(parameter)
    with torch.no_grad():
        assert write(parameter).all()


def test_no_gradient_flows_to_an_input(device):
    x = torch.ones(4, device=device, requires_grad=True)
    assert not arcweld.add(x, x).requires_grad
    assert not arcweld.copy_(torch.empty(4, device=device), x).requires_grad


def test_bad_arguments(device):
    x, out = torch.ones(2, 2, 6, device=device)
    for call, error, message in [
        (lambda: arcweld.copy_(out, x[0]), ValueError, r"copy_: x must have shape .* but has shape \[6\]"),
        (lambda: arcweld.copy_(out, x.long()), TypeError, "x must be bfloat16 or float16 or float32, but is int64"),
        (lambda: arcweld.copy_(out, 1.0), TypeError, "x must be a tensor, but is float"),
        (lambda: arcweld.fill_(out, x), TypeError, "fill_: value must be a number, but is Tensor"),
        (lambda: arcweld.fill_(out.int(), 1), TypeError, "out must be bfloat16 or float16 or float32, but is int32"),
        (lambda: arcweld.add(x, x.T), ValueError, r"add: b must have shape .* but has shape \[6, 2\]"),
        (lambda: arcweld.add(x, x.double()), TypeError, "b must be .* but is float64"),
        (lambda: arcweld.add(x, x, out=out[0]), ValueError, "out must have shape"),
        (lambda: arcweld.add(x, x, out=[]), TypeError, "out must be a tensor, but is list"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.unsanitized
def test_compiled_writes_reach_their_tensor(device):
    def accumulate(total, x):
        return arcweld.add(arcweld.fill_(total, 2), arcweld.add(x, x), out=total)

    total, x = torch.zeros(5, device=device), torch.ones(5, device=device, requires_grad=True)
    result = torch.compile(accumulate, fullgraph=True, backend="aot_eager")(total, x)
    assert total.tolist() == result.tolist() == [4] * 5
    assert not result.requires_grad
