"""Runs clang-tidy on every C++ and CUDA source of a build, and through them on every header.

clang can't read nvcc's command lines, so each source gets a command of its own, with the build's paths and macros.
A source that passed is skipped until its command, the checks or a byte that it reads changes. Those passes are kept in
CLANG_TIDY_CACHE_DIR, or else in the build's folder.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

# The clang-tidy wheel has no omp.h. GCC's serves, less one attribute that clang doesn't know.
GCC_INCLUDE = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
GCC_OPENMP = [f"-idirafter{GCC_INCLUDE}", "-D__malloc__(deallocator)="]
VERSION = subprocess.check_output(["clang-tidy", "--version"], text=True)
# How -H lists a header.
HEADER_LINE = re.compile(r"^\.+ (.+)\n", re.MULTILINE)


def clang_flags(source: Path, command: str) -> list[str]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    flags = ["-std=c++20", *(word for word in words if word.startswith(("-D", "-I", "-isystem", "-fopenmp")))]
    if source.suffix != ".cu":
        return [*flags, *GCC_OPENMP]
    toolkit = Path(os.environ.get("CUDA_HOME") or Path(words[0]).resolve().parents[1])
    # The device pass sees the host's code too.
    cuda = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", "-Wno-unknown-cuda-version"]
    return [*flags, *cuda, f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"]


def relative(text: str) -> str:
    """Without the checkout's path, so that a pass holds for any copy of it."""
    return text.replace(f"{Path.cwd()}/", "")


@cache
def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None


def is_clean(source: Path, command: str, passes: Path) -> bool:
    arguments = ["clang-tidy", "--quiet", str(source), "--", "-H", *clang_flags(source, command)]
    checks = [each for folder in source.parents if (each := digest(folder / ".clang-tidy"))]
    record = passes / hashlib.sha256(relative(repr([VERSION, checks, arguments])).encode()).hexdigest()
    if record.exists() and all(digest(Path(path)) == old for path, old in json.loads(record.read_text()).items()):
        return True

    start = time.time()
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    findings = f"\n{result.stdout}{HEADER_LINE.sub('', result.stderr)}" if result.returncode else ""
    print(f"clang-tidy {source}{findings}", flush=True)
    inputs = [Path(relative(path)) for path in (str(source), *HEADER_LINE.findall(result.stderr))]
    # A file that was edited meanwhile may not be the one that passed.
    if result.returncode == 0 and all(path.stat().st_mtime < start for path in inputs):
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({str(path): digest(path) for path in inputs}))
        draft.replace(record)
    return result.returncode == 0


def main(build: Path) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    ours = [source for source in commands if not source.is_relative_to(build.resolve())]
    passes = Path(os.environ.get("CLANG_TIDY_CACHE_DIR", build / "clang-tidy"))
    passes.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda source: is_clean(source, commands[source], passes), ours))
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
