#!/usr/bin/env bash
# Runs the stages that are named, or all of them, on both CUDA back ends. A stage that fails doesn't stop the others.
#
#   tools/test_gpu.sh [suite] [huge] [sweep] [repeats] [memcheck] [racecheck] [initcheck] [synccheck]
#
# It builds and installs nothing. PYTHON must import arcweld, pytest, pytest-xdist and hypothesis.
# With SANITIZE_SUITE=1, a sanitizer watches most of the suite instead of a call for each kernel.
set -uo pipefail
cd "$(dirname "$0")/.."

cores=$(env -u OMP_NUM_THREADS nproc)
: "${PYTHON:=python3}" "${CPP_TESTS:=build/dev/tests/cpp/arcweld_tests}" "${JOBS:=$((cores * 7 / 8 + (cores < 2)))}"
: "${SWEEP_CASES:=175}" "${REPEATS:=10000}"
stages=(suite huge sweep repeats memcheck racecheck initcheck synccheck)
sweep=tests/soundness/test_sweep.py
repeats=tests/soundness/test_repeats.py
watched=(-m gpu tests/soundness/test_every_kernel.py)
[[ ${SANITIZE_SUITE-} ]] && watched=(-m "gpu and not huge and not unsanitized" --ignore tests/bench)
pytest=("$PYTHON" -m pytest -q)
# The tests' processes already fill the cores.
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1

suite() {
  "$CPP_TESTS" --gtest_brief=1 &&
    "${pytest[@]}" -n "$JOBS" --dist worksteal -m "gpu and not huge" --ignore $sweep --ignore $repeats
}
huge() { "${pytest[@]}" -m huge; }
sweep() { "${pytest[@]}" -n "$JOBS" --dist worksteal -m gpu $sweep --sweep-cases "$SWEEP_CASES"; }
repeats() { "${pytest[@]}" -m gpu $repeats --repeats "$REPEATS"; }

# Without PyTorch's caching allocator, every tensor has bounds of its own and starts uninitialised.
sanitize() {
  local sanitizer=(compute-sanitizer --error-exitcode "${error_exitcode-1}" --tool "$@")
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" "${pytest[@]}" -k "${chosen-}" "${watched[@]}"
  local status=$?
  # A sanitizer runs one kernel at a time, and those tests need two at once.
  "${sanitizer[@]}" "$CPP_TESTS" --gtest_brief=1 --gtest_filter='-*ClusterLaunch*' && return $status
}
# A test asks for a GPU that isn't there, and the library checks every call's status itself.
memcheck() { sanitize memcheck --padding 256 --report-api-errors no ${SANITIZE_SUITE:+--kernel-name kns=arcweld}; }
# It reports races in cuBLAS's split-K kernels, and a filter on kernels' names crashes it. So its report is filtered.
racecheck() {
  local report status
  report=$(mktemp)
  error_exitcode=0 sanitize racecheck --print-limit 0 | tee "$report"
  status=$?
  grep -E '=========.*(arcweld|Internal Sanitizer Error)' "$report" && status=1
  rm "$report"
  return $status
}
# The tool doesn't see TMA's stores, so it would report every copy or load of what they wrote.
initcheck() {
  chosen="not (reads_cublas_stores or (hopper and reads_tma_stores))" sanitize initcheck --check-api-memory-access no
}
synccheck() { sanitize synccheck ${SANITIZE_SUITE:+--kernel-name kns=arcweld}; }

for stage in "$@"; do
  [[ " ${stages[*]} " == *" $stage "* ]] || { echo "There is no stage '$stage'. Choose from: ${stages[*]}" >&2; exit 2; }
done
(($#)) && stages=("$@")
"$PYTHON" -c 'import arcweld, sys; sys.exit(0 if arcweld.backend("cuda") else "This build finds no GPU to run on.")' || exit 2

failed=0
for stage in "${stages[@]}"; do
  echo "== $stage"
  SECONDS=0
  if $stage; then verdict=passed; else verdict=FAILED failed=1; fi
  summary+=("$stage $verdict in $SECONDS s")
done
printf '%s\n' "${summary[@]}"
exit $failed
