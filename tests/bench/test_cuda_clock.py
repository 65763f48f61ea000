import pytest
import torch

from arcweld.bench import Variant
from arcweld.bench._clock import Cost
from arcweld.bench._cuda import CudaClock
from bench.planted import forward_case, measure, square

pytestmark = pytest.mark.gpu

MEBIBYTE = 1 << 20


@pytest.fixture
def clock():
    return CudaClock(torch.device("cuda", 0))


def test_short_kernel_is_replayed_cold_with_its_backward(clock):
    for rows in measure(clock, Variant("v", square), size=MEBIBYTE // 4):
        row = rows["v"]
        assert row.status == "ok", row.reason
        assert (row.timing.method, row.timing.synchronizes) == ("graph", False)
        assert row.timing.flushed or row.timing.calls_per_batch * 2 * MEBIBYTE >= 4 * clock.cache_bytes


def test_in_place_kernel_is_restored_between_replays(clock):
    (rows,) = measure(clock, Variant("v", lambda x: x.mul_(x)), case=forward_case)
    assert rows["v"].status == "ok", rows["v"].reason
    assert rows["v"].timing.method == "graph"


def test_synchronisation_is_reported_and_not_captured(clock):
    (rows,) = measure(clock, Variant("v", lambda x: square(x) + 0 * x[0].item()), case=forward_case)
    assert rows["v"].status == "ok", rows["v"].reason
    assert (rows["v"].timing.method, rows["v"].timing.synchronizes) == ("events", True)


def test_device_is_kept_busy_while_a_region_is_queued(clock):
    torch.cuda.synchronize()
    idle = []
    clock.time(lambda: idle.append(torch.cuda.current_stream().query()), Cost(1e-6, launch_seconds=0.1)).seconds()
    assert idle == [False]


def test_peak_memory_is_what_was_asked_for(clock):
    assert clock.peak_bytes(lambda: torch.empty(MEBIBYTE + 1, dtype=torch.uint8, device="cuda")) == MEBIBYTE + 1


def test_out_of_memory_is_a_marked_cell(clock):
    (rows,) = measure(clock, Variant("greedy", lambda x: x.new_empty(1 << 40)), Variant("v", square), case=forward_case)
    assert (rows["greedy"].status, rows["v"].status) == ("out of memory", "ok")
