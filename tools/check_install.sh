#!/usr/bin/env bash
# Installs the last commit into new environments outside the checkout, and runs the benchmark there: once from a wheel
# built from the source distribution, and once from a git URL without CUDA. Run `make test` first.
# If PYTHON has PyTorch, the environments see its packages instead of downloading their own.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath "${ARCWELD_VENV:-$checkout/.venv}")/bin/python
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# With the relative paths of `make build`, a compiler cache already holds the objects.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch
build_dir=-Cbuild-dir=build/dev

install_and_run() {
  rm -rf venv
  ARCWELD_VENV=$scratch/venv make --silent --directory "$checkout" venv
  venv/bin/pip install --quiet "$build_dir" "$1"
  venv/bin/arcweld info
  venv/bin/arcweld bench linear_logp --quick --device cpu --variant arcweld --shape 64,64,1000
}

git clone --quiet "$checkout" source
"$python" -m build "$build_dir" --outdir dist source
install_and_run dist/*.whl

ARCWELD_CUDA=OFF install_and_run "git+file://$checkout"
