# Every target sets up what it needs, in $(VENV).
VENV ?= .venv
BASE_PYTHON ?= python3
PYTHON := $(VENV)/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Packages are installed without bytecode. Unless Python may cache it, each process compiles torch.
unexport PYTHONDONTWRITEBYTECODE

BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-slow lint format bench

demo: $(VENV)/.installed
	$(PYTHON) -m attnfast demo

# One thread a worker: the tests that are about threads set their own.
WORKERS := -n auto --maxprocesses 4 --dist worksteal -q

test: lint
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(WORKERS) -m "not slow"

test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(WORKERS) -m slow

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

format: $(VENV)/.dev
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CXX_SOURCES)

bench: $(VENV)/.dev
	$(PYTHON) -m pytest benchmarks/ --benchmark-only --benchmark-json build/benchmarks.json

$(PYTHON):
	$(BASE_PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(PYTHON)
	$(PYTHON) -m pip install -e .
	touch $@

# The libraries whose decoders are tested pin old versions of much else, hence --no-deps.
$(VENV)/.dev: $(BUILD_INPUTS) tests/requirements-hosts.txt | $(PYTHON)
	ATTNFAST_STRICT=1 $(PYTHON) -m pip install --no-compile -e ".[dev]"
	$(PYTHON) -m pip install --no-compile --no-deps -r tests/requirements-hosts.txt
	mkdir -p build
	touch $@ $(VENV)/.installed

include mk/gpu.mk mk/torches.mk
