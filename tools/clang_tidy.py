"""Runs clang-tidy on every C++ and CUDA source of a build, and through them on every header.

clang can't read nvcc's command lines, so each source gets a command of its own, with the build's paths and macros.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The clang-tidy wheel has no omp.h. GCC's serves, less one attribute that clang doesn't know.
GCC_INCLUDE = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
GCC_OPENMP = [f"-idirafter{GCC_INCLUDE}", "-D__malloc__(deallocator)="]


def clang_flags(source: Path, command: str) -> list[str]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    flags = ["-std=c++20", *(word for word in words if word.startswith(("-D", "-I", "-isystem", "-fopenmp")))]
    if source.suffix != ".cu":
        return [*flags, *GCC_OPENMP]
    toolkit = Path(os.environ.get("CUDA_HOME") or Path(words[0]).resolve().parents[1])
    # The device pass sees the host's code too.
    cuda = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", "-Wno-unknown-cuda-version"]
    return [*flags, *cuda, f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"]


def is_clean(source: Path, command: str) -> bool:
    arguments = ["clang-tidy", "--quiet", str(source), "--", *clang_flags(source, command)]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(f"clang-tidy {source}" + (f"\n{result.stdout}" if result.returncode else ""), flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    ours = [source for source in commands if not source.is_relative_to(build.resolve())]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda source: is_clean(source, commands[source]), ours))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
