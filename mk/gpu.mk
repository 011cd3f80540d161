.PHONY: gpu rehearse-gpu cuda-mock test-mock bench-mock machine-code test-variants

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

# The host's side of all that runs on a GPU, on the mock of tests/cuda_mock/.
ON_MOCK := -m tests.cuda_mock
MOCK_TESTS := tests/cuda_mock tests/pytorch/test_torch_internals.py::test_pools_and_devices
cuda-mock: $(VENV)/.dev
	$(PYTHON) $(ON_MOCK) --build

test-mock: cuda-mock
	OMP_NUM_THREADS=1 $(PYTHON) $(ON_MOCK) -m pytest $(WORKERS) $(MOCK_TESTS)

bench-mock: cuda-mock
	$(PYTHON) $(ON_MOCK) -m benchmarks.on_mock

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
