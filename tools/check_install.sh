#!/usr/bin/env bash
# Installs the last commit into new environments outside the checkout, and runs the benchmark there: once from a wheel
# built from the source distribution, and once from a git URL without CUDA. Run `make build` first.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python="$checkout/.venv/bin/python"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_run() {
  rm -rf venv
  "$python" -m venv venv
  venv/bin/pip install --quiet "$1"
  venv/bin/arcweld info
  venv/bin/arcweld bench linear_logp --quick --device cpu --variant arcweld --shape 64,64,1000
}

git clone --quiet "$checkout" source
"$python" -m build --outdir dist source
install_and_run dist/*.whl

ARCWELD_CUDA=OFF install_and_run "git+file://$checkout"
