# The tests that depend on torch's version, on the oldest and the newest that users can have. The
# native modules do not link torch, so those built in the checkout serve every environment.
.PHONY: test-torches test-oldest test-newest

TORCH_oldest := "torch==2.11.*"
TORCH_newest := torch
# A test belongs here if it checks what torch traces, guards, dispatches, differentiates or profiles,
# or a private name. The kernels' numbers and a search's arithmetic do not depend on torch's version.
TORCH_TESTS := tests/library tests/layers tests/pytorch tests/released tests/fused tests/decoding \
	tests/engine tests/integrations/test_compile_backend.py tests/integrations/test_spellings.py \
	tests/triton/test_backend.py tests/exported/test_preparation.py tests/exported/test_sizes.py \
	tests/profiling/test_events.py tests/profiling/test_parts.py::test_the_peak_is_the_most_held_at_once \
	tests/profiling/test_parts.py::test_parts_are_modules_as_written_and_operations_in_a_compiled_step \
	tests/profiling/test_parts.py::test_the_multiply_adds_of_torchs_layers \
	tests/profiling/test_report.py::test_it_refuses_to_share_torchs_profiler
SAME_ON_ANY_TORCH := tests/decoding/test_options.py tests/engine/test_bytecode.py \
	tests/library/test_reference.py

test-torches: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.installed cuda-mock
	PATH=$(abspath .venv-$*)/bin:$$PATH OMP_NUM_THREADS=1 \
		.venv-$*/bin/python -m pytest $(WORKERS) -m "not slow" $(TORCH_TESTS) \
		$(SAME_ON_ANY_TORCH:%=--ignore=%)
	OMP_NUM_THREADS=1 .venv-$*/bin/python $(ON_MOCK) -m pytest $(WORKERS) $(MOCK_TESTS)

UV := build/uv/bin/uv
$(UV): | $(PYTHON)
	$(PYTHON) -m pip install -q --upgrade --target build/uv uv

# These do not wait for $(VENV), so `make -j` downloads while it compiles. Delete the folder to get
# a newer torch.
.venv-oldest/.packages .venv-newest/.packages: .venv-%/.packages: \
		pyproject.toml mk/torches.mk tests/requirements-hosts.txt | $(UV)
	$(UV) venv --clear --python $(PYTHON) .venv-$*
	$(UV) pip install -q --python .venv-$* $(TORCH_$*) pytest-xdist hypothesis pybind11 \
		cloudpickle dill --requirements pyproject.toml --extra all
	$(UV) pip install -q --python .venv-$* --no-deps -r tests/requirements-hosts.txt
	touch $@

.venv-%/.installed: .venv-%/.packages | $(VENV)/.dev
	site=$$(echo .venv-$*/lib/*/site-packages) && echo "$(CURDIR)" > $$site/attnfast.pth && \
		cp -r $(VENV)/lib/*/site-packages/attnfast-*.dist-info $$site
	touch $@
