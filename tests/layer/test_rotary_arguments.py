"""What `rotary` and `rotary_` refuse, and their registration with PyTorch."""

import re

import pytest
import torch

import arcweld
from harness.ops.rotary import rotary_call

each_op = pytest.mark.parametrize("name", ["rotary", "rotary_"])


def tables(*shape, dtype=torch.bfloat16):
    return {"cos": torch.ones(shape, dtype=dtype), "sin": torch.ones(shape, dtype=dtype)}


def by_position(*shape, dtype=torch.int64):
    return tables(7, 16) | {"positions": torch.zeros(shape, dtype=dtype)}


@each_op
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor, but is list"),
        (
            {"x": torch.ones(5, 40)},
            ValueError,
            "x must have shape [B, S, heads, D] or [S, heads, D], but has shape [5,",
        ),
        ({"x": torch.ones(2, 5, 3, 40, dtype=torch.int32)}, TypeError, "x must be bfloat16 or float16 or float32"),
        (
            {"x": torch.ones(2, 3, 5, 40)},
            ValueError,
            "cos must have shape [S, R/2] or [B, S, R/2] with B = 2 and S = 3",
        ),
        ({"x": torch.ones(0, 2**20, 32)}, ValueError, "a token's size heads * D must be at most 16777216"),
        ({"x": torch.ones(2**16, 2**15, 0, 2)}, ValueError, "the number of tokens B * S must be at most 1073741824"),
        ({"cos": None}, TypeError, "cos must be a tensor, but is NoneType"),
        (tables(3, 5, 16), ValueError, "cos must have shape [S, R/2] or [B, S, R/2] with B = 2 and S = 5 as in x"),
        (tables(2, 1, 5, 16), ValueError, "cos must have shape [S, R/2] or [B, S, R/2]"),
        (tables(5, 40), ValueError, "cos must have one column for each pair, so at most 20 for x's D = 40"),
        (tables(5, 16, dtype=torch.float64), TypeError, "cos must be bfloat16, float16 or float32"),
        ({"sin": torch.ones(2, 5, 16)}, TypeError, "sin must be bfloat16 like cos, but is float32"),
        ({"sin": tables(5, 16)["sin"]}, ValueError, "sin must have shape [2, 5, 16] like cos, but has shape [5, 16]"),
        ({"positions": [0] * 5}, TypeError, "positions must be a tensor or None, but is list"),
        ({"positions": torch.arange(5)}, ValueError, "cos must have shape [P, R/2], but has shape [2, 5, 16]"),
        (by_position(5, dtype=torch.float32), TypeError, "positions must be int32 or int64, but is float32"),
        (by_position(2, 4), ValueError, "positions must have shape [S] or [B, S] with B = 2 and S = 5 as in x"),
        (by_position(), ValueError, "positions must have shape [S] or [B, S]"),
        ({"interleaved": "yes"}, TypeError, "interleaved must be a bool, but is str"),
    ],
)
def test_a_bad_argument_is_named(name, change, error, message):
    tensors = rotary_call("cpu").tensors
    before = tensors["x"].clone()
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        getattr(arcweld, name)(**tensors | change)
    assert torch.equal(tensors["x"], before)


@each_op
def test_positions_left_on_the_host_are_refused(gpu, name):
    call = rotary_call(gpu, name=name, table_rows=7)
    with pytest.raises(ValueError, match=f"{name}: positions must be on cuda:0 like x, but is on cpu"):
        call.with_tensors(positions=call.tensors["positions"].cpu()).forward()


@each_op
@pytest.mark.parametrize("position", [-1, 7])
def test_a_bad_position_raises_when_checked(device, name, position):
    call = rotary_call(device, name=name, table_rows=7)
    call.tensors["positions"][1, 3] = position
    before = call.tensors["x"].clone()
    message = f"{name}: positions must be in [0, 7), the rows of cos and sin, but is {position} for token 8"
    with arcweld.checked(), pytest.raises(IndexError, match=re.escape(message)):
        call.forward()
    assert torch.equal(call.tensors["x"], before)


@pytest.mark.parametrize("strides", [(0, 120, 40, 1), (600, 120, 20, 1), (120, 120, 40, 1)])
def test_in_place_refuses_a_tensor_that_overlaps_itself(device, strides):
    x, cos, sin = rotary_call(device).tensors.values()
    with pytest.raises(ValueError, match="rotary_: x must not overlap itself"):
        arcweld.rotary_(x.as_strided(x.shape, strides), cos, sin)


def test_in_place_refuses_tables_inside_x():
    x, cos, _ = rotary_call("cpu").tensors.values()
    with pytest.raises(ValueError, match="rotary_: sin must not overlap x"):
        arcweld.rotary_(x, cos, x[:, :, 0, :16])


def test_a_second_derivative_raises():
    leaves = rotary_call("cpu").leaves()
    (gradient,) = torch.autograd.grad(arcweld.rotary(**leaves).square().sum(), leaves["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()
