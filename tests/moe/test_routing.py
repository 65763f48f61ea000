"""`moe_dispatch` and `moe_combine` on given plans."""

import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import arcweld
from arcweld import reference
from harness.calls import Call, assert_accurate, assert_same_bits, bits, run_on_threads
from harness.layouts import LAYOUTS, contiguous_copy
from harness.normals import FLOATS, Normals
from harness.ops.routing import random_ids


def routing_calls(
    device,
    dtype=torch.bfloat16,
    *,
    tokens=(9,),
    k=3,
    experts=5,
    width=40,
    pad_to=4,
    skipped=0.5,
    weights_dtype=None,
    seed=0,
):
    """A dispatch and a combine, with NaN in all that neither may read."""
    normal = Normals(device, dtype, seed)
    ids = random_ids((*tokens, k), experts, normal.generator, skipped=skipped)
    plan = arcweld.moe_plan(ids, experts, pad_to=pad_to)
    is_unowned = ~torch.isin(torch.arange(plan.num_rows, device=device), plan.rows)
    x, upstream = normal(2, *tokens, width)
    y, upstream_rows = normal(2, plan.num_rows, width).masked_fill(is_unowned[:, None], torch.nan)
    weights = normal(*tokens, k, dtype=weights_dtype).masked_fill(plan.rows < 0, torch.nan)
    options = {"plan": plan}
    return (
        Call(arcweld.moe_dispatch, reference.moe_dispatch, {"x": x}, ("x",), upstream_rows, options),
        Call(
            arcweld.moe_combine,
            reference.moe_combine,
            {"y": y, "weights": weights},
            ("y", "weights"),
            upstream,
            options,
        ),
    )


@pytest.mark.parametrize("library", [arcweld, reference], ids=["arcweld", "reference"])
def test_a_small_example(device, library):
    plan = library.moe_plan(torch.tensor([[1, 0], [-1, 1]], device=device), 2, pad_to=2)
    x = torch.tensor([[1.0, 2], [3, 4]], device=device, requires_grad=True)
    weights = torch.tensor([[2.0, 3], [5, 7]], device=device, requires_grad=True)
    y = library.moe_dispatch(x, plan)
    out = library.moe_combine(y, weights, plan)
    out.sum().backward()
    assert y.tolist() == [[1, 2], [0, 0], [1, 2], [3, 4], [0, 0], [0, 0]]
    assert out.tolist() == [[5, 10], [21, 28]]
    assert x.grad.tolist() == [[5, 5], [7, 7]]
    assert weights.grad.tolist() == [[3, 3], [0, 7]]


floats = st.sampled_from(FLOATS)


@given(
    dtype=floats,
    weights_dtype=st.sampled_from([None, torch.float32]),
    tokens=st.tuples(st.integers(0, 300)) | st.tuples(st.integers(1, 3), st.integers(1, 9)),
    k=st.integers(0, 10),
    experts=st.integers(1, 10) | st.integers(1024, 1100),
    width=st.integers(0, 70) | st.sampled_from([64, 264]),
    pad_to=st.sampled_from([1, 3, 16]),
    skipped=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 2**31),
)
def test_random_routings_match_the_reference(
    device, dtype, weights_dtype, tokens, k, experts, width, pad_to, skipped, seed
):
    sizes = {"tokens": tokens, "k": k, "experts": experts, "width": width, "pad_to": pad_to}
    for call in routing_calls(device, dtype, weights_dtype=weights_dtype, skipped=skipped, seed=seed, **sizes):
        assert_accurate(call)


@pytest.mark.parametrize(("tokens", "experts", "pad_to"), [(9, 5, 1), (40, 1024, 8), (3000, 7, 128)])
def test_what_nobody_owns_is_written_as_zero(device, dtype, monkeypatch, tokens, experts, pad_to):
    dispatch, combine = routing_calls(device, dtype, tokens=(tokens,), experts=experts, pad_to=pad_to)
    is_unowned, is_skipped = combine.tensors["y"].isnan(), combine.tensors["weights"].isnan()
    assert is_unowned.any()
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, size: self.new_full(size, torch.nan))
    dispatched, combined = dispatch.run(), combine.run()
    assert all(result.isfinite().all() for result in (*dispatched.values(), *combined.values()))
    for zeros in (dispatched["output"][is_unowned], combined["y"][is_unowned], combined["weights"][is_skipped]):
        assert not bits(zeros).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_take_any_layout(device, dtype, layout):
    for call in routing_calls(device, dtype, width=2056, weights_dtype=torch.float32):
        for name, tensor in call.inputs().items():
            awkward = call.with_inputs(**{name: LAYOUTS[layout](tensor.nan_to_num())})
            assert_same_bits(awkward.run(), awkward.map(contiguous_copy).run())


def test_dispatch_keeps_every_bit(device, dtype):
    x = torch.randint(256, (300, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(dtype)
    x = x.to(device)
    plan = arcweld.moe_plan(torch.zeros(300, 1, dtype=torch.int32, device=device), 1)
    for tokens in (x, x[:, 1::2]):
        assert torch.equal(bits(arcweld.moe_dispatch(tokens, plan)), bits(tokens))


def test_sums_are_in_float32_and_in_slot_order(device):
    """Rows are in the opposite order. In that one, or in bfloat16, the sum would be 0 or 2."""
    plan = arcweld.moe_plan(torch.arange(5, -1, -1, device=device)[None], 6)
    y = torch.tensor([[2.0**30], [-(2.0**30)], [256], [1], [-256], [2]], device=device).flip(0).bfloat16()
    x = torch.zeros(1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert arcweld.moe_combine(y, torch.ones(1, 6, device=device), plan).item() == 3
    assert torch.autograd.grad(arcweld.moe_dispatch(x, plan), x, y)[0].item() == 3


def test_threads_do_not_change_the_bits():
    for call in routing_calls("cpu", torch.float32, tokens=(200,), width=1000):
        assert_same_bits(run_on_threads(call, 3), run_on_threads(call, 1))


@pytest.mark.parametrize("trains_weights", [False, True])
def test_combine_keeps_its_rows_only_for_the_weights(trains_weights):
    _, call = routing_calls("cpu")
    y = call.leaves()["y"] * 1
    storage = weakref.ref(y.untyped_storage())
    out = arcweld.moe_combine(y, call.tensors["weights"].requires_grad_(trains_weights), **call.options)
    del y
    assert out.requires_grad
    assert (storage() is not None) == trains_weights


def test_a_row_out_of_range_spoils_only_its_token(gpu):
    for call in routing_calls(gpu, skipped=0):
        plan = call.options["plan"]
        bad, skipped = (replace(plan, rows=plan.rows.clone()) for _ in range(2))
        lost_row = int(plan.rows[2, 1])
        bad.rows[2, 1], skipped.rows[2, 1] = plan.num_rows, -1
        results, expected = (call.with_options(plan=each).run() for each in (bad, skipped))
        for each in (results, expected):  # Its expert still owns it, but nothing is written there.
            each.get("y", each["output"])[lost_row] = 0
        if call.function is arcweld.moe_combine:
            expected["output"][2] = torch.nan
        torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def there_and_back(x, weights, plan):
    return arcweld.moe_combine(arcweld.moe_dispatch(x, plan) * 2, weights, plan)


@pytest.mark.unsanitized
def test_compiles_whole_with_a_plan_as_its_argument(device):
    torch.compiler.reset()
    compiled = torch.compile(there_and_back, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((13, "default"), (21, "fail_on_recompile")):
        dispatch, combine = routing_calls(device, tokens=(tokens,))
        tensors = {"x": dispatch.tensors["x"].clone(), "weights": combine.tensors["weights"]}
        call = Call(there_and_back, None, tensors, tuple(tensors), combine.upstream, combine.options)
        with torch.compiler.set_stance(stance):
            results = call.run(compiled)
        assert_same_bits(results, call.run())
