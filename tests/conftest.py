import pytest
import torch
from hypothesis import HealthCheck, settings

import arcweld

pytest.register_assert_rewrite("harness")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and arcweld.backend("cuda") is None:
        pytest.skip("needs a GPU")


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
