"""Random shapes, strides, dtypes and options for every op, between guard bytes, against float64."""

import traceback

import pytest

import arcweld
from harness.guards import run_guarded
from harness.sweep import DRAWS, draw_case

# Most kernels serve both CUDA back ends, so each back end has seeds of its own.
FIRST_SEEDS = {"cpu": 0, "hopper": 1_000_000, "portable": 2_000_000}
# Cases in one test. More tests spread more evenly over pytest-xdist's processes.
BATCH = 25


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        cases = range(metafunc.config.getoption("sweep_cases"))
        metafunc.parametrize("batch", [cases[first : first + BATCH] for first in cases[::BATCH]], ids=lambda b: b.start)


def test_every_op_is_swept():
    assert sorted(DRAWS) == sorted(arcweld.reference.__all__)


@pytest.mark.parametrize("op", DRAWS)
def test_random_cases(op, batch, device, request):
    backend, first_seed = arcweld.backend(device), request.config.getoption("sweep_seed")
    failures = []
    for seed in ((FIRST_SEEDS[backend] if first_seed is None else first_seed) + index for index in batch):
        case = draw_case(op, seed)
        try:
            case.judge(case.call, run_guarded(case.call, device))
        except Exception:
            test = f"{request.node.nodeid.partition('[')[0]}[0-{backend}-{op}]"
            rerun = f"pytest '{test}' --sweep-seed {seed} --sweep-cases 1"
            failures.append(f"{rerun}\n{case.describe()}\n{traceback.format_exc(limit=-2)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
