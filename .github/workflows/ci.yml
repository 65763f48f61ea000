name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
      PIP_NO_CACHE_DIR: "1" # The runner's disk has no room for a second copy of PyTorch.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tools/check_install.sh clones the checkout.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # .ci/run would install Debian's packages itself, but only as root.
      - name: Install the compilers
        working-directory: ${{ runner.temp }}
        run: |
          curl --fail --location --remote-name \
            https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            ccache cuda-cudart-dev-13-0 cuda-nvcc-13-0 g++ g++-12 git libgtest-dev make
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/arcweld-ci/ccache
            ~/.cache/arcweld-ci/clang-tidy
            ~/.cache/arcweld-ci/mypy
          key: ci-${{ github.sha }}
          restore-keys: ci-
      - run: .ci/run
