.PHONY: gpu rehearse-gpu cuda-mock test-mock test-gpu-on-mock bench-mock machine-code test-variants

# `make gpu` installs nothing: it uses $(VENV) if that exists, else the environment in use.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),$(BASE_PYTHON))
GPU_RESULTS ?= build/gpu
MINUTES ?= 60

gpu:
	$(GPU_PYTHON) -m benchmarks.on_gpu --out $(GPU_RESULTS) --minutes $(MINUTES)

# The mock of tests/cuda_mock/ logs what a GPU is asked to do, and with --compute also does it.
ON_MOCK := -m tests.cuda_mock
MOCK_TESTS := tests/cuda_mock tests/pytorch/test_torch_internals.py::test_pools_and_devices
# With the oldest torch, which is what machines with a card usually have.
COMPUTING := OMP_NUM_THREADS=1 $(abspath .venv-oldest)/bin/python $(ON_MOCK) --compute
# Newer torches record graphs in another way.
ON_NEWER_GRAPHS := tests/gpu/test_translation.py tests/gpu/test_graph_runner.py
cuda-mock: $(VENV)/.dev
	$(PYTHON) $(ON_MOCK) --build

test-mock: cuda-mock
	OMP_NUM_THREADS=1 $(PYTHON) $(ON_MOCK) -m pytest $(WORKERS) $(MOCK_TESTS)

test-gpu-on-mock: cuda-mock .venv-oldest/.installed
	$(COMPUTING) -m pytest $(WORKERS) -m gpu
	OMP_NUM_THREADS=1 $(PYTHON) $(ON_MOCK) --compute -m pytest $(WORKERS) $(ON_NEWER_GRAPHS)

# The steps of `make gpu` at tiny sizes, in a copy of the tracked files where only the mock is built.
rehearse-gpu: cuda-mock .venv-oldest/.installed
	rm -rf build/bare && mkdir -p build/bare/build
	git ls-files -z | xargs -0 cp -P --parents -t build/bare
	ln -s ../../cuda-mock build/bare/build/cuda-mock
	cd build/bare && CMAKE_TOOLCHAIN_FILE=$$PWD/tests/native/unoptimised.cmake \
		$(COMPUTING) -m benchmarks.on_gpu --rehearse --out ../rehearsal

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
