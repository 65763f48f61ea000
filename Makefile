# Every target sets up what it needs, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find include src bindings examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
SANITIZER_TOOL ?= memcheck

.PHONY: demo test test-gpu test-asan sanitize lint format performance-page build clean

demo: build
	$(BIN)/arcweld info
	$(BIN)/arcweld bench linear_logp --quick

test: CMAKE_OPTIONS = -Ccmake.define.ARCWELD_TESTS=ON
test: .venv/test.installed .venv/verl.installed build
	$(BUILD)/tests/cpp/arcweld_tests --gtest_brief=1
	$(BIN)/python -m pytest

test-gpu: CMAKE_OPTIONS = -Ccmake.define.ARCWELD_TESTS=ON
test-gpu: .venv/test.installed .venv/verl.installed build
	PYTHON=$(BIN)/python CPP_TESTS=$(BUILD)/tests/cpp/arcweld_tests tools/test_gpu.sh $(STAGES)

test-asan: .venv/base.installed .venv/test.installed
	ARCWELD_CUDA=OFF $(BIN)/pip install --no-build-isolation --no-deps --upgrade --target build/asan/site . \
		-Cbuild-dir=build/asan -Ccmake.define.ARCWELD_SANITIZE=ON -Ccmake.define.ARCWELD_TESTS=ON
	PYTHON=$(BIN)/python tools/test_asan.sh build/asan

lint: CMAKE_OPTIONS = -Ccmake.define.ARCWELD_TESTS=ON
lint: .venv/test.installed .venv/lint.installed build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/clang_tidy.py $(BUILD)

format: .venv/lint.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

# Without PyTorch's caching allocator, every tensor has bounds of its own. Graph capture needs that allocator.
sanitize: .venv/test.installed .venv/verl.installed build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(SANITIZER_TOOL) --error-exitcode 1 \
		--kernel-name kns=arcweld $(BIN)/python -m pytest -m "gpu and not huge and not unsanitized" --ignore tests/bench

performance-page: build
	$(BIN)/python -m tools.performance_page

build: .venv/base.installed
	$(BIN)/pip install --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
		-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON $(CMAKE_OPTIONS)

clean:
	rm -rf .venv build dist

# The linters' programs must be in .venv even if PYTHON has them.
.venv/lint.installed: PIP_OPTIONS = --ignore-installed
# verl's own bounds on transformers and Python exclude those that the other tests use. Its fused head needs neither.
.venv/verl.installed: PIP_OPTIONS = --no-deps --ignore-requires-python verl==0.9.1

.venv/%.installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python tools/requirements.py $* > .venv/$*.txt
	$(BIN)/pip install $(PIP_OPTIONS) --requirement .venv/$*.txt
	touch $@

# If PYTHON already has PyTorch, the new environment sees that installation instead of downloading its own.
.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(PYTHON) -c 'import importlib.util as u, os; s = u.find_spec("torch"); s and print(s.origin.rsplit(os.sep, 2)[0])' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/outer_torch.pth"
