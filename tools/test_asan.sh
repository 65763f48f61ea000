#!/usr/bin/env bash
# Runs the CPU tests of the ops on a build with ARCWELD_SANITIZE, whose Python package is in <build>/site.
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."
: "${PYTHON:=python3}"
export UBSAN_OPTIONS=print_stacktrace=1

"$build/tests/cpp/arcweld_tests" --gtest_brief=1 --gtest_filter='-*/portable:*/hopper'

# -S skips the hook of an editable installation, which would win over any path.
PYTHONPATH="$build/site:$("$PYTHON" -c 'import sys; print(*sys.path[1:], sep=":")')"
# ASan must load first, and must find the C++ runtime then to follow exceptions.
runtimes="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
# Python and PyTorch free little at exit. The GoogleTests look for leaks. A report would be lost in a captured descriptor.
PYTHONPATH=$PYTHONPATH LD_PRELOAD=$runtimes ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=2 \
  "$PYTHON" -S -m pytest -q --capture=sys -m "not gpu and not unsanitized and not download" \
  tests/test_hazards.py tests/test_reductions.py tests/{head,loss,layer,moe,decode,soundness}
