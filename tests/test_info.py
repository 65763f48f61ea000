import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import arcweld
from arcweld._probe import move_bytes


def test_the_library_and_the_package_have_one_version():
    assert arcweld.__version__ == arcweld.build_info().version == metadata.version("arcweld")


def test_backend_names():
    assert arcweld.backend("cpu") == "cpu"
    assert arcweld.backend("meta") is None
    assert arcweld.backend("cuda:99") is None


@pytest.mark.gpu
def test_force_portable_nests_and_ends():
    before = arcweld.backend("cuda")
    with arcweld.force_portable():
        with arcweld.force_portable():
            pass
        assert arcweld.backend("cuda") == "portable"
    assert arcweld.backend("cuda") == before


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_environment_can_force_portable():
    command = [sys.executable, "-c", "import arcweld; print(arcweld.backend('cuda'))"]
    assert subprocess.check_output(command, env=os.environ | {"ARCWELD_FORCE_PORTABLE": "1"}, text=True) == "portable\n"


@pytest.mark.parametrize(("read", "written"), [(0, 0), (4099, 4099), (5, 70_001), (6_000_003, 1000)])
def test_the_floor_kernel_writes_its_destination_and_no_more(gpu, read, written):
    source = torch.randint(128, (read,), dtype=torch.uint8, device=gpu)
    buffer = torch.full((written + 64,), 255, dtype=torch.uint8, device=gpu)
    move_bytes(source, buffer[:written], dependent_launch=True)
    assert (buffer[:written] != 255).all()
    assert (buffer[written:] == 255).all()
    copied = min(read, written) // 16 * 16
    assert torch.equal(buffer[:copied], source[:copied])
