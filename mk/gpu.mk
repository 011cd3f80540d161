.PHONY: gpu machine-code test-variants

# `make gpu` installs nothing: it uses $(VENV) if that exists, else the environment in use.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),$(BASE_PYTHON))
GPU_RESULTS ?= build/gpu-results.json

gpu:
	$(GPU_PYTHON) -m benchmarks.on_gpu $(GPU_RESULTS)

machine-code: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m benchmarks.machine_code

# Every variant of the Triton kernels for every chip. `make test` compiles a sample.
test-variants: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m pytest -n auto -q tests/triton/test_compile.py
