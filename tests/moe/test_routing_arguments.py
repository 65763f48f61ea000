"""What `moe_dispatch` and `moe_combine` refuse, and their registration with PyTorch."""

import re
from dataclasses import replace

import pytest
import torch

import arcweld
from arcweld import MoePlan

IDS = torch.tensor([[0, 2], [2, 1], [0, -1]])
PLAN = arcweld.moe_plan(IDS, 3)
TENSORS = {"moe_dispatch": {"x": torch.ones(3, 8)}, "moe_combine": {"y": torch.ones(6, 8), "weights": torch.ones(3, 2)}}
each_op = pytest.mark.parametrize("name", TENSORS)


def assert_refused(name, change, error, message):
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        getattr(arcweld, name)(**TENSORS[name] | {"plan": PLAN} | change)


@each_op
@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (PLAN.rows, TypeError, "plan must be a MoePlan, but is Tensor"),
        (MoePlan.from_counts(torch.tensor([2, 4]), 6), ValueError, "plan must come from moe_plan: one from counts"),
        (replace(PLAN, begins=[0, 2, 3]), TypeError, "plan.begins must be a tensor, but is list"),
        (replace(PLAN, rows=PLAN.rows.long()), TypeError, "plan.rows must be int32, but is int64"),
        (replace(PLAN, ends=PLAN.ends[:2]), ValueError, "plan.ends must have shape [E] with E = 3 as in plan.begins"),
        (replace(PLAN, rows=PLAN.rows.to("meta")), ValueError, "rows must be on cpu"),
        (arcweld.moe_plan(IDS[:2], 3), ValueError, "the plan doesn't fit"),
    ],
)
def test_a_bad_plan_is_named(name, plan, error, message):
    assert_refused(name, {"plan": plan}, error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor, but is list"),
        ({"x": torch.ones(3, 8).int()}, TypeError, "x must be bfloat16 or float16 or float32, but is int32"),
        ({"x": torch.ones(4, 8)}, ValueError, "the plan doesn't fit: x must have shape [..., H] with the leading"),
        ({"x": torch.ones(1, 3, 8)}, ValueError, "the plan doesn't fit: x must have shape [..., H]"),
        ({"x": torch.ones(())}, ValueError, "the plan doesn't fit: x must have shape [..., H]"),
        (
            {"x": torch.ones(0, 2**24 + 1), "plan": arcweld.moe_plan(IDS[:0], 3)},
            ValueError,
            "the width H must be at most 16777216",
        ),
        ({"y": None}, TypeError, "y must be a tensor, but is NoneType"),
        ({"y": torch.ones(6, 8).double()}, TypeError, "y must be bfloat16, float16 or float32"),
        (
            {"y": torch.ones(7, 8)},
            ValueError,
            "the plan doesn't fit: y must be a matrix with plan.num_rows = 6 rows, but has shape [7, 8]",
        ),
        ({"y": torch.ones(6)}, ValueError, "the plan doesn't fit: y must be a matrix"),
        ({"weights": 1.0}, TypeError, "weights must be a tensor, but is float"),
        ({"weights": IDS}, TypeError, "weights must be bfloat16 or float16 or float32, but is int64"),
        (
            {"weights": torch.ones(2, 3)},
            ValueError,
            "the plan doesn't fit: weights must have the shape of its expert ids, [3, 2], but has shape [2, 3]",
        ),
    ],
)
def test_a_bad_tensor_is_named(change, error, message):
    assert_refused("moe_dispatch" if "x" in change else "moe_combine", change, error, message)


@each_op
@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("rows", "token 0 goes to row 6, but there are 6 rows"),
        ("ends", "expert 1 owns rows [2, 6), which must lie in [5, 6)"),
    ],
)
def test_a_plan_whose_values_do_not_fit_raises(device, name, field, message):
    plan = arcweld.moe_plan(IDS.to(device), 3)
    plan = replace(plan, **{field: getattr(plan, field) + 3})
    tensors = {key: tensor.to(device) for key, tensor in TENSORS[name].items()}
    with arcweld.checked():
        assert_refused(name, tensors | {"plan": plan}, IndexError, f"the plan doesn't fit: {message}")


def test_a_second_derivative_is_refused():
    x = torch.ones(3, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(arcweld.moe_dispatch(x, PLAN).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()
