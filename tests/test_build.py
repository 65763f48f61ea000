"""What the package requires, and what its build refuses."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

# Reads an accumulator before the wait, unless it is compiled with PIPELINED.
WGMMA = r"""
extern "C" __global__ void products(unsigned long long a, unsigned long long b, float* out) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a + i), "l"(b));
#ifndef PIPELINED
    out[i + 1] = d[0];
#endif
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]));
  out[0] = d[0];
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(probe NONE)
include({root}/cmake/Cuda.cmake)
add_library(serial OBJECT wgmma.cu)
add_library(pipelined OBJECT wgmma.cu)
target_compile_definitions(pipelined PRIVATE PIPELINED)
"""


def cmake(*arguments):
    return subprocess.run(["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def configure(folder, *options):
    (folder / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT))
    (folder / "wgmma.cu").write_text(WGMMA)
    return cmake("-S", folder, "-B", folder / "build", "-DARCWELD_CUDA_ARCHITECTURES=90", *options)


def tvm_ffi_versions(requirements):
    (versions,) = (each.specifier for each in map(Requirement, requirements) if each.name == "apache-tvm-ffi")
    return versions


@pytest.mark.parametrize("pinned", ["0.1.9", "0.1.11"], ids=["verl's engines", "SGLang and vLLM"])
def test_the_tvm_ffi_that_an_engine_pins_is_allowed_and_no_older_than_the_builds(pinned):
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    allowed = tvm_ffi_versions(config["project"]["dependencies"])
    (built,) = tvm_ffi_versions(config["build-system"]["requires"])
    assert pinned in allowed
    assert built.operator == "=="
    assert f">={built.version}" in map(str, allowed)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("cuda", ["AUTO", "ON"])
@pytest.mark.parametrize("release", ["11.8", "12.6"])
def test_an_old_toolkit_is_refused(tmp_path, cuda, release):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.85'\n")
    nvcc.chmod(0o755)
    result = configure(tmp_path, f"-DARCWELD_CUDA={cuda}", f"-DCMAKE_CUDA_COMPILER={nvcc}")
    assert result.returncode != 0
    assert f"needs CUDA 12.8 or later, but {nvcc} is {release}." in " ".join(result.stdout.split())


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("nvcc")), reason="needs CMake and nvcc")
def test_a_strict_build_refuses_serialised_wgmmas(tmp_path):
    configure(tmp_path, "-DARCWELD_CUDA=ON", "-DARCWELD_STRICT=ON", "-DCMAKE_CUDA_COMPILER=nvcc").check_returncode()
    cmake("--build", tmp_path / "build", "--target", "pipelined").check_returncode()
    result = cmake("--build", tmp_path / "build", "--target", "serial")
    assert result.returncode != 0
    assert "ptxas serialised wgmmas" in result.stdout
