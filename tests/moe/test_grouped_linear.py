"""The grouped products against a loop over the experts, with NaN in every row that nobody owns."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import arcweld
from harness.calls import Call, assert_accurate, assert_same_bits, run_on_threads
from harness.ops.experts import linear_call

GROUPS = {
    "ragged": {"sizes": [70, 1, 300, 33], "gap": 3},
    "empty expert": {"sizes": [3, 0, 5], "gap": 1},
    "single expert": {"sizes": [130], "gap": 5},
    "fully packed": {"sizes": [128, 256, 64], "gap": 0},
}
# Each turns an [E, N, K] weight into a view of another storage order.
ORDERS = {
    "[E, N, K]": lambda weight: weight,
    "[E, K, N]": lambda weight: weight.mT.contiguous().mT,
    "[K, E*N]": lambda weight: weight.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "[N, E*K]": lambda weight: weight.transpose(0, 1).contiguous().transpose(0, 1),
}


def make_plan(device, sizes, gap=0):
    """With `gap` unowned rows before each expert's, and after the last."""
    ends = torch.tensor(list(accumulate(size + gap for size in sizes)), dtype=torch.int32)
    begins = ends - torch.tensor(sizes, dtype=torch.int32)
    return arcweld.MoePlan(rows=None, begins=begins.to(device), ends=ends.to(device), num_rows=int(ends[-1]) + gap)


def unowned_rows(plan):
    row = torch.arange(plan.num_rows, device=plan.ends.device)[:, None]
    return ~((plan.begins <= row) & (row < plan.ends)).any(1)


def make_call(device, dtype, sizes, gap=0, order="[E, N, K]", **shape):
    plan = make_plan(device, sizes, gap)
    dense = linear_call(device, dtype, rows=(plan.num_rows,), experts=len(sizes), **shape)
    poison = partial(torch.Tensor.masked_fill, mask=unowned_rows(plan)[:, None], value=torch.nan)
    x, weight, bias = (dense.tensors[name] for name in dense.differentiable)
    tensors = {"x": poison(x), "weight": ORDERS[order](weight), "bias": bias}
    functions = arcweld.grouped_linear, arcweld.reference.grouped_linear
    return Call(*functions, tensors, tuple(tensors), poison(dense.upstream), {"plan": plan})


def assert_right(call):
    results, plan = call.run(), call.options["plan"]
    assert_accurate(call, results)
    for name in ("output", "x"):
        assert not results[name][unowned_rows(plan)].any()
    for name in results.keys() & {"weight", "bias"}:
        assert not results[name][plan.begins == plan.ends].any()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("depth", "width"), [(72, 264), (136, 136)], ids=["K != N", "K = N"])
def test_matches_a_loop_over_experts(device, dtype, groups, order, depth, width):
    assert_right(make_call(device, dtype, **GROUPS[groups], order=order, depth=depth, width=width))


def test_has_every_width_of_tile(device, dtype):
    sizes = [32 * step + offset for step in range(1, 9) for offset in (0, 1)]
    assert_right(make_call(device, dtype, sizes, gap=1))


@pytest.mark.unsanitized
@pytest.mark.parametrize("order", ["[E, N, K]", "[E, K, N]"])
def test_deals_out_many_more_tiles_than_run_at_once(gpu, order):
    sizes = [4500, *(37 * expert % 290 for expert in range(300))]
    assert_right(make_call(gpu, torch.bfloat16, sizes, gap=2, order=order, depth=520, width=776))


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 3) | st.integers(0, 600), min_size=1, max_size=6),
    gap=st.integers(0, 9),
    order=st.sampled_from(list(ORDERS)),
    depth=st.sampled_from([8, 37, 64, 200]),
    width=st.sampled_from([8, 37, 64, 264]),
)
def test_takes_any_groups(device, sizes, gap, order, depth, width):
    assert_right(make_call(device, torch.bfloat16, sizes, gap, order, depth=depth, width=width))


@pytest.mark.parametrize("shape", [{"depth": 0}, {"width": 0}], ids=["K = 0", "N = 0"])
def test_takes_empty_matrices(device, shape):
    assert_right(make_call(device, torch.bfloat16, [3, 0, 5], 1, **shape))


def test_has_no_bias_by_default(device, dtype):
    call = make_call(device, dtype, **GROUPS["ragged"])
    del call.tensors["bias"]
    assert_right(replace(call, differentiable=("x", "weight")))


def test_takes_an_fp32_bias_beside_16_bit_rows(device):
    call = make_call(device, torch.bfloat16, **GROUPS["ragged"])
    assert_right(call.with_tensors(bias=call.tensors["bias"].float()))


def test_sums_in_fp32(device):
    """In bfloat16 the sums would stick at 256."""
    ones = partial(torch.ones, device=device, dtype=torch.bfloat16)
    call = make_call(device, torch.bfloat16, [1024], depth=1024, width=1024)
    results = call.map(lambda tensor: ones(tensor.shape)).with_tensors(bias=0 * ones(1, 1024)).run()
    assert all((result == 1024).all() for result in results.values())


def test_a_neighbours_infinity_reaches_nothing(device, dtype):
    call = make_call(device, dtype, [5, 70, 9])
    spoiled = call.map(torch.clone)
    spoiled.tensors["x"][5:75] = spoiled.upstream[5:75] = torch.inf
    expected, results = call.run(), spoiled.run()
    assert torch.equal(results["weight"][::2], expected["weight"][::2])
    assert torch.equal(results["output"][:5], expected["output"][:5])


def test_deep_tiles_of_several_widths_wait_for_each_other(gpu):
    assert_right(make_call(gpu, torch.bfloat16, [700, 30, 0, 520], depth=16_392, width=2824))


def test_a_row_has_the_same_bits_in_any_group(gpu, dtype):
    call = make_call(gpu, dtype, [700], depth=520)
    x, weight, bias = call.tensors.values()
    together = call.forward()
    for rows in (1, 33, 200):
        assert torch.equal(arcweld.grouped_linear(x[-rows:], weight, make_plan(gpu, [rows]), bias), together[-rows:])


@pytest.mark.parametrize("order", ORDERS)
def test_the_weights_gradient_has_its_order(device, order):
    call = make_call(device, torch.bfloat16, [3, 0, 5], order=order)
    assert call.run()["weight"].stride() == call.tensors["weight"].stride()


def test_has_the_same_bits_on_any_number_of_threads():
    call = make_call(torch.device("cpu"), torch.float32, **GROUPS["ragged"], width=300)
    assert_same_bits(run_on_threads(call, 1), run_on_threads(call, 3))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[1:], ValueError, r"the plan doesn't fit: x must be a matrix with plan.num_rows = 8 rows"),
        ("x", lambda x: x.double(), TypeError, "x must be bfloat16, .* but is float64"),
        ("x", lambda x: x.tolist(), TypeError, "x must be a tensor, but is list"),
        ("weight", lambda w: w[1:], ValueError, r"the plan doesn't fit: it has 3 experts, but weight has shape \[2,"),
        ("weight", lambda w: w.mT, ValueError, r"weight must have shape .*K.*72.* but has shape \[3, 72, 40\]"),
        ("weight", lambda w: w[0], ValueError, r"weight must have shape .* but has shape \[40, 72\]"),
        ("weight", lambda w: w.half(), TypeError, "weight must be bfloat16 like x, but is float16"),
        ("bias", lambda b: b[0], ValueError, r"bias must have shape .* but has shape \[40\]"),
    ],
)
def test_refuses_bad_arguments(device, name, change, error, message):
    call = make_call(device, torch.bfloat16, [3, 0, 5])
    with pytest.raises(error, match=f"grouped_linear: {message}"):
        call.with_tensors(**{name: change(call.tensors[name])}).forward()


def test_refuses_ranges_that_leave_the_matrix(device):
    call = make_call(device, torch.bfloat16, [3, 0, 5])
    plan = call.options["plan"]
    with arcweld.checked(), pytest.raises(IndexError, match=r"doesn't fit: expert 2 owns rows \[3, 9\)"):
        call.with_options(plan=replace(plan, ends=plan.ends + (plan.ends == 8))).forward()


def test_a_gpu_cuts_ranges_to_the_matrix(gpu):
    call = make_call(gpu, torch.bfloat16, [3, 0, 5])
    begins, ends = torch.tensor([[-7, 3, 3], [3, 3, 2**30]], dtype=torch.int32, device=gpu)
    wild = replace(call.options["plan"], begins=begins, ends=ends)
    assert_same_bits(call.with_options(plan=wild).run(), call.run())


def test_a_gpu_stays_in_bounds_when_ranges_overlap(gpu):
    """With one weight for all experts, it doesn't matter whose result a row gets."""
    call = make_call(gpu, torch.bfloat16, [300, 0, 0, 0, 0, 0])
    x, weight, _ = call.tensors.values()
    plan, shared = call.options["plan"], weight[:1].repeat(6, 1, 1)
    overlapping = replace(plan, begins=torch.zeros_like(plan.begins))
    assert torch.equal(arcweld.grouped_linear(x, shared, overlapping), arcweld.grouped_linear(x, shared, plan))


@contextmanager
def bytes_with_nothing_mapped_before(size):
    """`size` is a multiple of 2 MiB."""
    driver = pytest.importorskip("cuda.bindings.driver")

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS
        return results[0] if results else None

    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    reserved = call(driver.cuMemAddressReserve, 2 * size, 0, 0, 0)
    memory, start = call(driver.cuMemCreate, size, properties, 0), int(reserved) + size
    call(driver.cuMemMap, start, size, 0, memory, 0)
    call(driver.cuMemSetAccess, start, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    torch.cuda.synchronize()
    call(driver.cuMemUnmap, start, size)
    call(driver.cuMemRelease, memory)
    call(driver.cuMemAddressFree, reserved, 2 * size)


def test_touches_nothing_before_its_rows(gpu):
    """Hopper reaches ragged rows through a window that starts far before them."""
    call = make_call(gpu, torch.bfloat16, [5, 0, 300], depth=4096)
    x = call.tensors["x"]
    with bytes_with_nothing_mapped_before(4 << 20) as memory:
        at_the_edge = memory[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
        assert_same_bits(call.with_tensors(x=at_the_edge).run(), call.run())
