#!/usr/bin/env bash
# Runs the CPU tests of the ops on a build with ARCWELD_SANITIZE, whose Python package is in <build>/site.
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."
: "${PYTHON:=python3}"
export UBSAN_OPTIONS=print_stacktrace=1

"$build/tests/cpp/arcweld_tests" --gtest_brief=1 --gtest_filter='-*/portable:*/hopper'

# -S skips the hook of an editable installation, which would win over any path.
python="$PYTHON -S"
PYTHONPATH="$build/site:$("$PYTHON" -c 'import sys; print(*sys.path[1:], sep=":")')"
# ASan must load first, and must find the C++ runtime then to follow exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
# Python and PyTorch free little at exit, so only the GoogleTests look for leaks.
export PYTHONPATH LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive
# A sanitizer ends the process, so its report would be lost in a captured file descriptor.
# fp16 touches the same bytes as bf16.
$python -m pytest -q --capture=sys --dist worksteal --tx "${JOBS:-$(nproc --all)}*popen//python=$python" \
  -m "not gpu and not unsanitized" -k "not fp16" tests/test_hazards.py tests/test_reductions.py \
  tests/{head,loss,layer,moe,linear_attention,decode,soundness}
