import os
import subprocess
import sys
import textwrap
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


def run_python(program, **variables):
    """Gives what it printed, and its errors."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.check_output(command, env=os.environ | variables, stderr=subprocess.STDOUT, text=True)


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs PyTorch's CUDA and no driver")
def test_importing_neither_looks_for_the_driver_nor_changes_the_environment():
    program = """
        import os, torch
        before = dict(os.environ)
        print("STAGE", flush=True)
        import arcweld, arcweld.compat.sglang
        arcweld.add(torch.ones(3), torch.ones(3))
        print("STAGE", flush=True)
        assert os.environ == before
        torch.cuda.is_available()
    """
    _, importing, asking = run_python(program, LD_DEBUG="libs").split("STAGE")
    assert "libcuda.so" in asking
    assert "libcuda.so" not in importing


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_devices_can_be_hidden_after_importing():
    program = """
        import os, torch, arcweld, arcweld.compat.sglang
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print("visible:", torch.cuda.is_available(), arcweld.backend("cuda"))
    """
    assert "visible: False None" in run_python(program)


def test_tensors_take_the_exchange_api(device, monkeypatch):
    """tvm-ffi's other ways to a tensor go through Python, and cost microseconds each."""
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", None)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    ones = torch.ones(3, device=device)
    assert arcweld.add(ones, ones).tolist() == [2, 2, 2]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_first_op_may_be_captured():
    program = """
        import torch, arcweld
        x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = arcweld.add(x, x)
        x.fill_(4)
        graph.replay()
        print("total:", total.tolist())
    """
    assert "total: [8.0, 8.0, 8.0]" in run_python(program)


@pytest.mark.parametrize(("read", "written"), [(0, 0), (4099, 4099), (5, 70_001), (6_000_003, 1000)])
def test_the_floor_kernel_writes_its_destination_and_no_more(gpu, read, written):
    source = torch.randint(128, (read,), dtype=torch.uint8, device=gpu)
    buffer = torch.full((written + 64,), 255, dtype=torch.uint8, device=gpu)
    move_bytes(source, buffer[:written], dependent_launch=True)
    assert (buffer[:written] != 255).all()
    assert (buffer[written:] == 255).all()
    copied = min(read, written) // 16 * 16
    assert torch.equal(buffer[:copied], source[:copied])
