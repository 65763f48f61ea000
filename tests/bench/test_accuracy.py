import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arcweld.bench import Variant, _accuracy
from arcweld.bench._accuracy import Judge, errors, fault
from bench.planted import FakeClock, make_case, measure, square


def verdicts(forward, **options):
    clock = FakeClock()
    return [rows["v"] for rows in measure(clock, Variant("v", clock.costing(4e-3, forward)), **options)]


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda x: x * x * 1.001, id="slightly off"),
        pytest.param(lambda x: (x * x).index_fill(0, torch.tensor([3]), math.nan), id="one NaN"),
        pytest.param(lambda x: (x * x)[None], id="another shape"),
        pytest.param(lambda x: None, id="nothing"),
    ],
)
def test_wrong_output_is_marked_and_still_timed(forward):
    row = verdicts(forward)[0]
    assert row.status == "wrong"
    assert row.reason.startswith("output ")
    assert row.timing is not None


def test_wrong_gradient_is_found_behind_a_right_output():
    forward, both = verdicts(lambda x: x * x.detach())
    assert (forward.status, both.status) == ("ok", "wrong")
    assert both.accuracy["grad_x"].relative_rms == pytest.approx(0.5)


def test_variant_that_is_right_only_at_first_is_wrong():
    right_calls = iter(range(3))
    assert verdicts(lambda x: square(x) if next(right_calls, None) is not None else x + 0)[0].status == "wrong"


def test_tolerance_follows_plain_pytorch_in_the_same_dtype():
    assert [row.status for row in verdicts(square, dtype=torch.bfloat16)] == ["ok", "ok"]
    assert verdicts(lambda x: square(x.bfloat16()).float())[0].status == "wrong"


def test_absolute_limit_binds_only_variants_under_test():
    def case(size, **options):
        return dataclasses.replace(make_case(size, **options), max_abs_error={"output": 1e-4})

    clock = FakeClock()
    forward = clock.costing(4e-3, square)
    variants = Variant("ours", forward), Variant("theirs", forward, peer=True)
    rows = measure(clock, *variants, case=case, dtype=torch.bfloat16)[0]
    assert (rows["ours"].status, rows["theirs"].status) == ("wrong", "ok")


def test_integers_must_be_exact():
    truth = {"ids": torch.arange(10**6, 10**6 + 100)}
    judge = Judge(truth, truth, torch.float32)
    off_by_one = truth["ids"].index_add(0, torch.tensor([0]), torch.tensor([1]))
    assert fault(judge.check({"ids": truth["ids"].int()}, {})) is None
    assert fault(judge.check({"ids": off_by_one}, {})).startswith("ids has")


def test_precision_is_the_tolerance_when_plain_pytorch_fails():
    truth = torch.linspace(1, 2, 100, dtype=torch.float64)
    judge = Judge({"y": truth}, None, torch.bfloat16)
    assert fault(judge.check({"y": truth.bfloat16()}, {})) is None
    assert fault(judge.check({"y": truth * 1.02}, {})) is not None


def test_infinities_and_nans_must_match_the_truth():
    truth = torch.tensor([-math.inf, math.nan, 2.0], dtype=torch.float64)
    assert errors(torch.tensor([-math.inf, math.nan, 3.0]), truth) == (0.5, 1.0)
    assert errors(torch.tensor([0.0, math.nan, 2.0]), truth) == (math.inf, math.inf)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(size=st.integers(1, 60), chunk=st.integers(1, 70))
def test_errors_do_not_depend_on_the_chunking(size, chunk):
    result, truth = torch.randn(2, size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_accuracy, "_CHUNK_ELEMENTS", chunk)
        found = errors(result, truth)
    assert found == pytest.approx((float((result - truth).norm() / truth.norm()), float((result - truth).abs().max())))
