import fcntl
import gc
import os
from importlib import metadata
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import arcweld

pytest.register_assert_rewrite("harness")

# Inductor would build and load a probe for each of the CPU's vector extensions, in every process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable")]


def pytest_addoption(parser):
    parser.addoption("--sweep-cases", type=int, default=5, help="random cases for each op on each back end")
    parser.addoption("--sweep-seed", type=int, help="the first case's seed, on every back end")
    parser.addoption("--repeats", type=int, default=100, help="times that each pipelined kernel must give its bits")


def pytest_report_header():
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "apache-tvm-ffi"))


def pytest_collection_finish():
    """The garbage collector would take a tenth of the time. A GPU's memory can't wait as long for it."""
    gc.freeze()
    if arcweld.backend("cuda") is None:
        gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or extension modules report their frozen objects as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Processes that share a GPU take turns at the huge tests."""
    if not item.get_closest_marker("huge"):
        return (yield)
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and arcweld.backend("cuda") is None:
        pytest.skip("needs a GPU")


def pytest_runtest_teardown():
    # Other processes may share the GPU.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def use_backend(name):
    if name == "portable":
        with arcweld.force_portable():
            yield torch.device("cuda")
        return
    device = torch.device("cpu" if name == "cpu" else "cuda")
    if arcweld.backend(device) != name:
        pytest.skip("needs the Hopper back end")
    yield device


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def device(request):
    """Runs a test on each back end."""
    yield from use_backend(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu(request):
    """Runs a test on each CUDA back end."""
    yield from use_backend(request.param)


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param
