from unittest import mock

import pytest
import torch

from arcweld.bench import Case, Variant, Work
from bench.planted import FakeClock, forward_case, measure, square

MS = 1e-3


@pytest.fixture
def clock():
    return FakeClock()


def test_passes_are_timed_apart(clock):
    def backward(outputs, upstream, x):
        clock.spend(2 * MS)
        x.grad = 2 * x.detach() * upstream[0]

    forward, both = measure(
        clock,
        Variant("both", clock.costing(MS, square), backward=backward),
        Variant("inference", clock.costing(MS, square), backward=None),
    )
    assert forward["both"].timing.seconds.median == pytest.approx(MS)
    assert both["both"].timing.seconds.median == pytest.approx(3 * MS)
    assert both["both"].status == forward["inference"].status == "ok"
    assert "inference" not in both


def test_compilation_preparation_reset_and_postprocess_are_untimed(clock):
    first_call = iter([60.0])

    def forward(x, out):
        clock.spend(next(first_call, MS))
        return torch.mul(x, -x, out=out)

    variant = Variant(
        "slow to start",
        forward,
        prepare=clock.costing(5.0, lambda x: {"out": torch.empty_like(x)}),
        reset=clock.costing(7 * MS, lambda x, out: None),
        postprocess=clock.costing(9.0, lambda results: {"output": -results["output"]}),
    )
    ([row],) = (rows.values() for rows in measure(clock, variant, case=forward_case))
    assert row.status == "ok"
    assert row.timing.seconds.median == pytest.approx(MS)
    assert row.timing.seconds.spread == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("warm", [False, True])
def test_in_place_variant_never_sees_its_own_output(clock, warm):
    seen = []

    def in_place(x):
        seen.append(x.clone())
        x.numpy()[:] **= 2  # Behind PyTorch's back, as a custom kernel writes.
        return x

    def bystander(x):
        seen.append(x.clone())
        return square(x)

    variants = [Variant(each.__name__, clock.costing(MS, each)) for each in (in_place, bystander)]
    (rows,) = measure(clock, *variants, case=forward_case, warm_cache=warm)
    assert {row.status for row in rows.values()} == {"ok"}
    assert len(seen) > 40
    assert all(torch.equal(x, seen[0]) for x in seen)


def test_accumulated_gradients_and_overwritten_upstream_are_reset(clock):
    seen = []

    def backward(outputs, upstream, x):
        seen.append((x.grad, upstream[0].clone()))
        outputs[0].backward(upstream[0])
        upstream[0].zero_()

    _, both = measure(clock, Variant("accumulates", clock.costing(MS, square), backward=backward))
    assert both["accumulates"].status == "ok"
    assert len(seen) > 20
    assert all(grad is None and torch.equal(upstream, seen[0][1]) for grad, upstream in seen)


def test_reset_runs_before_every_call_and_outside_the_timed_region(clock):
    def reset(x, total):
        assert not clock.timing
        total.zero_()

    def adds_up(name, reset):
        forward = clock.costing(MS, lambda x, total: total.add_(x * x))
        return Variant(name, forward, prepare=lambda x: {"total": torch.zeros_like(x)}, reset=reset)

    (rows,) = measure(clock, adds_up("reset", reset), adds_up("not reset", None), case=forward_case)
    assert rows["reset"].status == "ok"
    assert rows["not reset"].status == "wrong"


def test_copies_of_inputs_keep_strides_and_aliasing(clock):
    def case(size, *, dtype, device):
        packed = torch.randn(size, 6)
        return Case(inputs={"x": packed[:, 1:3], "y": packed[:, 3:5]}, forward=Work(flops=1))

    layouts = set()

    def forward(x, y):
        layouts.add((x.stride(), x.storage_offset(), y.data_ptr() - x.data_ptr()))
        return x.mul_(y)

    (rows,) = measure(clock, Variant("v", clock.costing(MS, forward)), case=case, reference=lambda x, y: x * y)
    assert rows["v"].status == "ok"
    assert layouts == {((6, 1), 1, 8)}


@pytest.mark.parametrize("size", [64, 1 << 18], ids=["flushed", "1 MiB, rotated"])
def test_no_timed_call_finds_its_input_in_the_cache(clock, size):
    addresses = []
    flush = clock.flush_cache
    clock.flush_cache = lambda: (flush(), addresses.clear())
    distances = []

    def forward(x):
        if clock.timing and x.data_ptr() in addresses:
            distances.append(len(set(addresses[::-1][: addresses[::-1].index(x.data_ptr()) + 1])) * 2 * x.nbytes)
        addresses.append(x.data_ptr())
        return square(x)

    (rows,) = measure(clock, Variant("v", clock.costing(5 * MS, forward)), case=forward_case, size=size)
    if size == 64:
        assert rows["v"].timing.flushed
        assert not distances
    else:
        assert clock.flushes == 0
        assert min(distances) >= 4 * clock.cache_bytes


def test_warm_reuses_one_input_and_never_flushes(clock):
    addresses = set()

    def forward(x):
        if clock.timing:
            addresses.add(x.data_ptr())
        return square(x)

    (rows,) = measure(clock, Variant("v", clock.costing(MS, forward)), case=forward_case, warm_cache=True)
    assert rows["v"].timing.calls_per_batch > 1
    assert (len(addresses), clock.flushes) == (1, 0)


@pytest.mark.parametrize("good_calls", [0, 1, 2, 5, 20])
@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("planted\nmore"), "error"), (torch.OutOfMemoryError("planted"), "out of memory")],
)
def test_variant_that_raises_is_marked_and_the_others_go_on(clock, good_calls, error, status):
    calls = iter(range(good_calls))

    def fails(x):
        if next(calls, None) is None:
            raise error
        return square(x)

    variants = Variant("fails", clock.costing(MS, fails)), Variant("works", clock.costing(MS, square))
    for rows in measure(clock, *variants):
        assert (rows["fails"].status, rows["fails"].timing) == (status, None)
        assert rows["fails"].reason == f"{type(error).__name__}: planted"
        assert rows["works"].status == "ok"


@pytest.mark.parametrize(("floor_runs_backward", "ratios"), [(False, [1, 3]), (True, [1, 1])])
def test_floor_runs_backward_only_if_asked(clock, floor_runs_backward, ratios):
    variant = Variant("v", clock.costing(MS, square), backward=clock.costing(2 * MS, Variant.backward))
    passes = measure(clock, variant, floor=variant, floor_runs_backward=floor_runs_backward)
    assert [rows["v"].timing.floor_ratio.median for rows in passes] == pytest.approx(ratios)


def test_a_suites_context_holds_for_the_variants_and_the_floor_and_then_ends(clock):
    settings, seen = {}, set()

    def noting(name):
        def forward(x):
            seen.add((name, settings.get("mode")))
            return square(x)

        return Variant(name, clock.costing(MS, forward))

    measure(clock, noting("v"), floor=noting("floor"), context=lambda: mock.patch.dict(settings, mode="fast"))
    assert seen == {("v", "fast"), ("floor", "fast")}
    assert not settings


def test_failing_floor_leaves_the_times(clock):
    (rows,) = measure(clock, Variant("v", clock.costing(MS, square)), case=forward_case, floor=Variant("f", lambda: 0))
    assert rows["v"].timing.seconds.median == pytest.approx(MS)
    assert rows["v"].timing.floor_ratio is None


def test_nothing_is_timed_without_a_truth(clock):
    forward, _ = measure(clock, Variant("v", clock.costing(MS, square)), reference=lambda x: x @ torch.ones(3))
    assert (forward["v"].status, forward["v"].timing) == ("error", None)
    assert forward["v"].reason.startswith("the float64 reference: RuntimeError")


def test_inputs_are_seeded(clock):
    seen = []
    for _ in range(2):
        torch.rand(1)
        measure(clock, Variant("v", clock.costing(MS, lambda x: seen.append(x) or square(x))), case=forward_case)
    assert torch.equal(seen[0], seen[-1])


def test_peak_memory_counts_temporaries_and_results_but_not_inputs(clock):
    def wasteful(x):
        scratch = x.new_empty(10 * len(x))
        return torch.mul(x, x, out=scratch[: len(x)]).clone()

    variants = [Variant(each.__name__, clock.costing(MS, each)) for each in (square, wasteful)]
    (rows,) = measure(clock, *variants, case=forward_case, size=1024)
    assert (rows["square"].peak_bytes, rows["wasteful"].peak_bytes) == (4096, 11 * 4096)
