.PHONY: gpu rehearse-gpu machine-code test-variants

# `make gpu` installs nothing: it uses $(VENV) if that exists, else the environment in use.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),$(BASE_PYTHON))
GPU_RESULTS ?= build/gpu

gpu:
	$(GPU_PYTHON) -m benchmarks.on_gpu --out $(GPU_RESULTS)

# The same steps on the CPU, in a copy of the tracked files where nothing is built.
rehearse-gpu: $(VENV)/.dev
	rm -rf build/bare && mkdir -p build/bare
	git ls-files -z | xargs -0 cp -P --parents -t build/bare
	cd build/bare && $(abspath $(PYTHON)) -m benchmarks.on_gpu --rehearse --out ../rehearsal

machine-code: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m benchmarks.machine_code

# Every variant of the Triton kernels for every chip. `make test-slow` compiles a sample.
test-variants: $(VENV)/.dev
	ATTNFAST_ALL_VARIANTS=1 $(PYTHON) -m pytest -n auto -q tests/triton/test_compile.py

# NVIDIA's compiler from its Python packages, for a machine without a CUDA toolkit. Use it with
# CUDA_HOME=build/cuda. Its parts must be of one release, which their own requirements do not ensure.
NVCC_PARTS := cuda-nvcc cuda-crt nvvm cuda-runtime cuda-cccl
build/cuda/bin/nvcc: | $(PYTHON)
	$(PYTHON) -m pip install -q --upgrade --no-deps --target build/cuda-parts \
		$(NVCC_PARTS:%='nvidia-%==13.0.*')
	ln -sfn cuda-parts/nvidia/cu13 build/cuda
	ln -sfn lib build/cuda/lib64
