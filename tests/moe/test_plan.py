"""`moe_plan` and `MoePlan.from_counts`."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from arcweld import MoePlan, reference
from harness.calls import Call, assert_same_bits, run_on_threads
from harness.layouts import LAYOUTS
from harness.ops.routing import random_ids

index_dtypes = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


def assert_planned(ids, experts, pad_to=1):
    plan, expected = (library.moe_plan(ids, experts, pad_to=pad_to) for library in (arcweld, reference))
    for name in ("rows", "begins", "ends"):
        torch.testing.assert_close(getattr(plan, name), getattr(expected, name), rtol=0, atol=0)
    assert type(plan.num_rows) is int
    assert plan.num_rows % pad_to == 0
    assert plan.ends[-1] <= plan.num_rows


@pytest.mark.parametrize("library", [arcweld, reference], ids=["arcweld", "reference"])
@pytest.mark.parametrize(
    ("pad_to", "rows", "begins", "ends", "num_rows"),
    [
        (1, [[3, 0], [1, -1], [-1, 4], [2, 5]], [0, 3, 3], [3, 3, 6], 8),
        (4, [[4, 0], [1, -1], [-1, 5], [2, 6]], [0, 4, 4], [3, 4, 7], 16),
    ],
)
def test_a_small_example(device, library, pad_to, rows, begins, ends, num_rows):
    plan = library.moe_plan(torch.tensor([[2, 0], [0, -1], [3, 2], [0, 2]], device=device), 3, pad_to=pad_to)
    assert (plan.rows.tolist(), plan.begins.tolist(), plan.ends.tolist()) == (rows, begins, ends)
    assert plan.num_rows == num_rows


@given(
    tokens=st.integers(0, 40) | st.integers(0, 3000),
    k=st.integers(0, 9),
    experts=st.integers(1, 10) | st.integers(1, 2100),
    pad_to=st.sampled_from([1, 2, 3, 16, 128]),
    skipped=st.sampled_from([0, 0.5, 1]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 2**31),
)
def test_random_routings_match_a_stable_sort(device, tokens, k, experts, pad_to, skipped, index_dtype, seed):
    generator = torch.Generator(device).manual_seed(seed)
    assert_planned(random_ids((tokens, k), experts, generator, skipped=skipped, dtype=index_dtype), experts, pad_to)


@pytest.mark.parametrize("experts", [1, 128, 1024, 1400, 8192])
def test_slot_counts_around_each_cut(device, experts):
    ids = random_ids((2**17 + 1, 1), experts, torch.Generator(device).manual_seed(0))
    for edge in (32, 512, 1024, 4096, 2**14, 2**17):
        for slots in (edge - 1, edge, edge + 1):
            assert_planned(ids[:slots], experts, pad_to=8)


def test_millions_of_slots(gpu):
    assert_planned(random_ids((2**19 + 1, 8), 1024, torch.Generator(gpu).manual_seed(0)), 1024, pad_to=128)


def test_one_expert_takes_every_slot(device):
    plan = arcweld.moe_plan(torch.full((5000, 4), 6, device=device), 8)
    assert torch.equal(plan.rows.flatten(), torch.arange(20000, device=device))
    assert plan.ends.tolist() == [0] * 6 + [20000] * 2


def test_the_most_padding_fits(device):
    for experts in (3, 10):  # One slot each, for all experts or only some.
        plan = arcweld.moe_plan(torch.arange(3, device=device)[:, None], experts, pad_to=64)
        assert plan.rows.flatten().tolist() == [0, 64, 128]
        assert plan.num_rows == 192


def test_wide_ids_do_not_wrap(device):
    plan = arcweld.moe_plan(torch.tensor([2**32, 1, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)], device=device), 2)
    assert plan.rows.tolist() == [-1, 0, -1, -1, -1, -1]


@index_dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_layout(device, index_dtype, layout):
    ids = random_ids((3, 700, 4), 9, torch.Generator(device).manual_seed(0), dtype=index_dtype)
    assert_planned(LAYOUTS[layout](ids), 9, pad_to=2)
    counts = LAYOUTS[layout](torch.tensor([3, 0, 5], dtype=index_dtype, device=device))
    assert MoePlan.from_counts(counts, 9).ends.tolist() == counts.cumsum(0).tolist()


def test_threads_do_not_change_a_plan():
    ids = random_ids((20000, 4), 64, torch.Generator().manual_seed(0))
    call = Call(lambda ids: arcweld.moe_plan(ids, 64).rows, None, {"ids": ids})
    assert_same_bits(run_on_threads(call, 3), run_on_threads(call, 1))


@index_dtypes
@pytest.mark.parametrize("experts", [0, 1, 3, 512, 1500])
def test_counts_are_stacked(device, index_dtype, experts):
    counts = (torch.arange(experts, device=device) * 7 % 5).to(index_dtype)
    for spare in (0, 4):
        plan = MoePlan.from_counts(counts, int(counts.sum()) + spare)
        assert plan.rows is None
        assert plan.num_rows == counts.sum() + spare
        assert plan.begins.dtype == plan.ends.dtype == torch.int32
        assert torch.equal(plan.ends, counts.cumsum(0))
        assert torch.equal(plan.ends - plan.begins, counts)


BAD_COUNTS = [
    ([2, -1, 3], [2, 2, 5], "counts must not be negative, but is -1 for expert 1"),
    ([2, 5, 3], [2, 6, 6], "counts must add up to at most num_rows = 6, but expert 1 has 5 rows where 4 are left"),
    ([1, 2**63 - 1, 2**63 - 1], [1, 6, 6], "counts must add up to at most num_rows = 6"),
]


@pytest.mark.parametrize(("counts", "ends", "message"), BAD_COUNTS)
def test_bad_counts_raise_or_are_cut(device, counts, ends, message):
    counts = torch.tensor(counts, device=device)
    with arcweld.checked(), pytest.raises(IndexError, match=re.escape(f"MoePlan.from_counts: {message}")):
        MoePlan.from_counts(counts, 6)
    if device.type == "cuda":
        plan = MoePlan.from_counts(counts, 6)
        assert (plan.begins.tolist(), plan.ends.tolist()) == ([0, *ends[:-1]], ends)


@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [4, 5000])
def test_a_graph_follows_new_routing(gpu, tokens):
    generator = torch.Generator(gpu).manual_seed(0)
    ids, counts = random_ids((tokens, 4), 16, generator), torch.zeros(16, dtype=torch.int32, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        plan, stacked = arcweld.moe_plan(ids, 16), MoePlan.from_counts(counts, ids.numel())
    for skipped in (0, 0.5):
        expected = reference.moe_plan(ids.copy_(random_ids(ids.shape, 16, generator, skipped=skipped)), 16)
        counts.copy_(expected.ends - expected.begins)
        graph.replay()
        assert torch.equal(plan.rows, expected.rows)
        assert torch.equal(plan.ends, expected.ends)
        assert torch.equal(stacked.ends, expected.ends)


@pytest.mark.unsanitized
def test_plans_leave_a_compiled_graph_with_dynamic_shapes(device):
    def plans(ids):
        plan = arcweld.moe_plan(ids, 5, pad_to=4)
        return plan, MoePlan.from_counts(plan.ends - plan.begins, ids.numel())

    torch.compiler.reset()
    compiled = torch.compile(plans, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((13, "default"), (2, "fail_on_recompile"), (40, "fail_on_recompile")):
        ids = random_ids((tokens, 3), 5, torch.Generator(device).manual_seed(0))
        with torch.compiler.set_stance(stance):
            results = compiled(ids)
        for result, expected in zip(results, plans(ids), strict=True):
            torch.testing.assert_close(vars(result), vars(expected))


IDS = torch.zeros(4, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": [[0]]}, TypeError, "expert_ids must be a tensor, but is list"),
        ({"expert_ids": IDS.float()}, TypeError, "expert_ids must be int32 or int64, but is float32"),
        ({"expert_ids": IDS[0, 0]}, ValueError, "expert_ids must have shape [..., k], but has shape []"),
        ({"num_experts": 2.0}, TypeError, "num_experts must be an integer, but is float"),
        ({"num_experts": 0}, ValueError, "num_experts must be from 1 to 8192, but is 0"),
        ({"num_experts": 2**40}, ValueError, "num_experts must be from 1 to 8192, but is 1099511627776"),
        ({"pad_to": None}, TypeError, "pad_to must be an integer, but is NoneType"),
        ({"pad_to": 0}, ValueError, "pad_to must be at least 1, but is 0"),
        ({"pad_to": 2**29}, ValueError, "the number of rows must be at most 1073741824, but is 1610612736"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=re.escape(f"moe_plan: {message}")):
        arcweld.moe_plan(**{"expert_ids": IDS, "num_experts": 3} | change)


@pytest.mark.parametrize(
    ("counts", "num_rows", "error", "message"),
    [
        ([1, 2], 3, TypeError, "counts must be a tensor, but is list"),
        (IDS[0].float(), 3, TypeError, "counts must be int32 or int64, but is float32"),
        (IDS, 3, ValueError, "counts must have shape [E], but has shape [4, 2]"),
        (IDS[0], IDS.sum(), TypeError, "num_rows must be an integer, but is Tensor"),
        (IDS[0], -1, ValueError, "num_rows must be from 0 to 1073741824, but is -1"),
    ],
)
def test_a_bad_argument_of_from_counts_is_named(counts, num_rows, error, message):
    with pytest.raises(error, match=re.escape(f"MoePlan.from_counts: {message}")):
        MoePlan.from_counts(counts, num_rows)
