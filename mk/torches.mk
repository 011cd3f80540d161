# The tests that depend on torch's version, on the oldest and the newest that users can have. The
# native modules do not link torch, so those built in the checkout serve every environment.
.PHONY: test-torches test-oldest test-newest

TORCH_oldest := "torch==2.11.*"
TORCH_newest := torch
TORCH_TESTS := tests/library tests/layers tests/pytorch tests/released tests/fused tests/decoding \
	tests/engine tests/integrations/test_compile_backend.py tests/integrations/test_spellings.py \
	tests/triton/test_backend.py tests/exported/test_preparation.py tests/exported/test_sizes.py

test-torches: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.installed cuda-mock
	PATH=$(abspath .venv-$*)/bin:$$PATH OMP_NUM_THREADS=1 \
		.venv-$*/bin/python -m pytest $(WORKERS) -m "not slow" $(TORCH_TESTS)
	OMP_NUM_THREADS=1 .venv-$*/bin/python $(ON_MOCK) -m pytest $(WORKERS) $(MOCK_TESTS)

# Delete the folder to get a newer torch.
.venv-%/.installed: pyproject.toml mk/torches.mk tests/requirements-hosts.txt | $(VENV)/.dev
	$(VENV)/bin/uv venv --clear --python $(PYTHON) .venv-$*
	$(VENV)/bin/uv pip install -q --python .venv-$* $(TORCH_$*) pytest-xdist hypothesis pybind11 \
		cloudpickle dill --requirements pyproject.toml --extra all
	$(VENV)/bin/uv pip install -q --python .venv-$* --no-deps -r tests/requirements-hosts.txt
	site=$$(echo .venv-$*/lib/*/site-packages) && echo "$(CURDIR)" > $$site/attnfast.pth && \
		cp -r $(VENV)/lib/*/site-packages/attnfast-*.dist-info $$site
	touch $@
