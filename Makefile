# Every target sets up what it needs, in .venv and build/. ARCWELD_VENV puts that environment elsewhere.

PYTHON ?= python3
VENV := $(abspath $(or $(ARCWELD_VENV),.venv))
BIN := $(VENV)/bin
BUILD := build/dev
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find include src bindings examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
SANITIZER_TOOL ?= memcheck
# sm_80's code also runs on 86 and 89, and the driver compiles its PTX for 100 and up.
WHEEL_ARCHITECTURES := 80,90,80-ptx
TEST_PACKAGES := $(VENV)/test.installed $(VENV)/verl.installed
# Two threads each keep the CPU kernels' splitting of work under test. The processes fill the cores, so none may spin.
# With these thresholds, malloc reuses the references' large tensors instead of mapping them afresh.
PYTEST := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432 \
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal

.PHONY: demo test test-newest-ffi test-gpu test-asan sanitize lint lint-quick tidy format performance-page wheel \
	build runtime venv clean

demo: $(VENV)/transformers.installed build
	$(BIN)/arcweld info
	$(BIN)/arcweld demo

test test-newest-ffi test-gpu sanitize tidy: CMAKE_OPTIONS = -Ccmake.define.ARCWELD_TESTS=ON

test: $(TEST_PACKAGES) build
	$(BUILD)/tests/cpp/arcweld_tests --gtest_brief=1
	$(PYTEST)

# `test` runs on the tvm-ffi that we build against, which is the oldest. These pass every kind of value and error.
test-newest-ffi: $(TEST_PACKAGES) build
	rm -rf build/newest-ffi
	$(BIN)/pip install --target build/newest-ffi "$$($(BIN)/python tools/requirements.py run | grep tvm-ffi)"
	PYTHONPATH=$(CURDIR)/build/newest-ffi $(PYTEST) -m "not huge" tests/test_info.py tests/*/test_*_arguments.py

sanitize: export SANITIZE_SUITE = 1
sanitize: STAGES = $(SANITIZER_TOOL)
test-gpu sanitize: $(TEST_PACKAGES) build
	PYTHON=$(BIN)/python CPP_TESTS=$(BUILD)/tests/cpp/arcweld_tests tools/test_gpu.sh $(STAGES)

test-asan: $(VENV)/base.installed $(VENV)/test.installed
	ARCWELD_CUDA=OFF $(BIN)/pip install --no-build-isolation --no-deps --upgrade --target build/asan/site . \
		-Cbuild-dir=build/asan -Ccmake.define.ARCWELD_SANITIZE=ON -Ccmake.define.ARCWELD_TESTS=ON
	PYTHON=$(BIN)/python tools/test_asan.sh build/asan

lint: lint-quick tidy

lint-quick: $(TEST_PACKAGES) $(VENV)/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

tidy: $(VENV)/lint.installed build
	$(BIN)/python tools/clang_tidy.py $(BUILD)

format: $(VENV)/lint.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

performance-page: build
	$(BIN)/python -m tools.performance_page $(RESULTS)

# The two libraries that are left out must be the copies that apache-tvm-ffi and PyTorch load.
wheel: $(VENV)/base.installed $(VENV)/wheel.installed
	rm -rf build/unaudited
	ARCWELD_CUDA=ON ARCWELD_CUDA_ARCHITECTURES=$(or $(ARCWELD_CUDA_ARCHITECTURES),$(WHEEL_ARCHITECTURES)) \
		$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir build/unaudited -Cbuild-dir=build/wheel .
	$(BIN)/auditwheel repair --exclude libtvm_ffi.so --exclude libgomp.so.1 --wheel-dir dist build/unaudited/*.whl

build: $(VENV)/base.installed
	$(BIN)/pip install --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
		-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON $(CMAKE_OPTIONS)

# An environment with only what the package requires, and one with nothing.
runtime: $(VENV)/run.installed
venv: $(VENV)/pyvenv.cfg

clean:
	rm -rf .venv build dist

$(TEST_PACKAGES) $(VENV)/transformers.installed: | $(VENV)/base.installed
# The linters' programs must be in the environment even if PYTHON has them.
$(VENV)/lint.installed: private PIP_OPTIONS = --ignore-installed
# verl's own bounds on transformers and Python exclude those that the other tests use. Its fused head needs neither.
$(VENV)/verl.installed: private PIP_OPTIONS = --no-deps --ignore-requires-python

# A stamp lists what was installed. pip runs when that list changes, whatever the checkout's dates.
$(VENV)/%.installed: venv
	@$(BIN)/python tools/requirements.py $* > $@.wanted
	@cmp -s $@.wanted $@ || $(BIN)/pip install $(PIP_OPTIONS) --requirement $@.wanted
	@mv $@.wanted $@

# If PYTHON already has PyTorch, the new environment sees that installation instead of downloading its own.
# PYTHON is asked first: afterwards the name may mean the new environment's.
FIND_TORCH := import importlib.util as u, os; s = u.find_spec("torch"); s and print(s.origin.rsplit(os.sep, 2)[0])
$(VENV)/pyvenv.cfg:
	outer=$$($(PYTHON) -c '$(FIND_TORCH)') && $(PYTHON) -m venv $(VENV) && \
		echo "$$outer" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/outer_torch.pth"
