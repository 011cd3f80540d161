.PHONY: gpu machine-code test-variants test-oldest

# `make gpu` installs nothing: it uses $(VENV) if that exists, else the environment in use.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),$(BASE_PYTHON))
GPU_RESULTS ?= build/gpu-results.json
OLDEST_VENV ?= .venv-oldest

gpu:
	$(GPU_PYTHON) -m benchmarks.on_gpu $(GPU_RESULTS)

machine-code: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m benchmarks.machine_code

# Every variant of the Triton kernels for every chip. `make test` compiles a sample.
test-variants: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m pytest -n auto -q tests/triton/test_compile.py

test-oldest: $(OLDEST_VENV)/.installed
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest -q tests/triton tests/conformance -k triton

$(OLDEST_VENV)/.installed:
	$(BASE_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install "torch==2.11.*" "triton==3.6.*" numpy pytest hypothesis
	touch $@
