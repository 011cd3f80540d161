import contextlib
import dataclasses
from collections.abc import Callable
from unittest import mock

import pytest
import torch

import attnfast
from attnfast import accuracy, backends
from attnfast.core import signatures
from attnfast.core.operands import DTYPES, INPUTS
from attnfast.decoding.native_loop import NativeLoop
from attnfast.triton_kernels.tiles import MOST_MOVED
from tests.cuda_mock import machine

GRADIENTS = {f"grad_{name}" for name in (*INPUTS, "group_keys")}
OUTPUTS = {
    "scores": {"scores"},
    "attend": {"context", "weights"},
    "scores_backward": GRADIENTS,
    "attend_backward": {"grad_scores", *GRADIENTS},
    "cache_keys": {"key_cache"},
    "linear": {"output", "float_output"},
    "maxout": {"maxima"},
    "gather": {"picked"},
    "linear_backward": {"grad_input"},
    "cell": {"new_hidden", "new_cell", "gates"},
    "cell_backward": {f"grad_{x}" for x in ("input", "hidden", "cell", "gates", "hidden_gates")},
    "weight_gradient": {"grad_weight"},
    "sequence": {"new_hidden", "new_cell", "all_gates", "all_hidden", "all_cells"},
    "sequence_backward": {f"grad_{x}" for x in ("hidden", "cell", "all_gates", "all_hidden_gates")},
    "int8_lookup": {"embedded"},
    "top_tokens": {"top_scores", "top_tokens"},
    "allow_tokens": {"allowed"},
    "advance": {"origins", "moves", *[f"target_{at}" for at in range(MOST_MOVED)]},
    "linear_with_next": {"output"},
    "embed": {"picked"},
    "refresh": set(),
}
_ADVANCE = NativeLoop.advance
# What kernels both read and write.
UPDATED = {"widths", "totals", "new_paths", "step_counters", "trail", "copy", "stale", "states"}
UPDATED |= {
    "tokens",
    *[f"best_{x}" for x in ("scores", "totals", "places", "endings")],
}


def forget_backends():
    """A real process never replaces a backend, so what was decided about one is kept."""
    backends.cached_choice.cache_clear()
    signatures.decisions.clear()


@dataclasses.dataclass
class Target:
    name: str
    backend: str
    # A context manager that gives the Backend, or skips.
    open: Callable
    device: str = "cpu"
    dtypes: tuple = DTYPES
    # Emulators get fewer generated examples, and skip the tests that need large inputs.
    slow: bool = False
    marks: tuple = ()
    # (kernel, problem, tensors) of each call in the current test
    calls: list = dataclasses.field(default_factory=list, repr=False)

    @contextlib.contextmanager
    def running(self):
        running = dataclasses.replace(self, calls=[])

        def watched(real_run):
            def run(kernel, problem, tensors, *more, **options):
                # An element that a kernel leaves unwritten then shows.
                for name in () if "stale" in tensors else OUTPUTS[kernel]:
                    if (output := tensors.get(name)) is not None:
                        output.fill_(torch.nan if output.is_floating_point() else -1)
                running.calls.append((kernel, problem, dict(tensors)))
                real_run(kernel, problem, tensors, *more, **options)

            return run

        def noted(name, real_run):
            def run(*arguments):
                running.calls.append((name, arguments[0], None))
                return real_run(*arguments)

            return run

        def advance(loop, most):
            try:
                _ADVANCE(loop, most)
            finally:
                made = loop.search.steps - loop._first_step
                running.calls.append(("loop", loop._plan, min(made, 1) if loop._run_step else made))

        with self.open() as backend:
            launchers = {x: watched(getattr(backend, x)) for x in ("run", "run_decoding")}
            launchers["run_program"] = noted("program", backend.run_program)
            if hasattr(backend, "conclude"):
                launchers["conclude"] = noted("conclude", backend.conclude)
            with (
                mock.patch.multiple(backend, **launchers),
                mock.patch.object(NativeLoop, "advance", advance),
                mock.patch.dict(backends.loaded, {self.backend: backend}),
                attnfast.use_backend(self.backend),
            ):
                forget_backends()
                try:
                    yield running
                finally:
                    forget_backends()

    @property
    def kernels_run(self):
        return {call[0] for call in self.calls}

    def need(self, dtype=torch.float32, large=False):
        if dtype not in self.dtypes or (large and self.slow):
            self.skip(f"{self.name} does not run {'large inputs' if large else dtype}")

    def need_hardware(self, reason):
        if self.device == "cuda" and machine.IS_LOADED:
            self.skip(f"it needs a real GPU: {reason}")

    def skip(self, reason):
        self.calls.append("skipped")  # or the fixture would fail it for running no kernel
        pytest.skip(reason)

    def randn(self, *shape, scale=1.0, dtype=torch.float32):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def tensor(self, data):
        return torch.as_tensor(data).to(self.device)

    def inputs(self, batch, queries, keys, width, value_width, scale=1.0, dtype=torch.float32):
        return {
            "query": self.randn(batch, queries, width, scale=scale, dtype=dtype),
            "key": self.randn(batch, keys, width, scale=scale, dtype=dtype),
            "value": self.randn(batch, keys, value_width, dtype=dtype),
            "weight": self.randn(width, scale=2 / max(width, 1) ** 0.5, dtype=dtype),
        }

    def check(self, function, inputs):
        """The accuracy rule, for the outputs and all gradients of function(**inputs)."""
        assert accuracy.violations(function, inputs) == []


def gpu_target(backend, opener):
    """On a real GPU, or on the mock that computes."""
    options = {"slow": machine.COMPUTES, "marks": (pytest.mark.gpu,)}
    return Target(f"{backend}-gpu", backend, opener, device="cuda", **options)


def fixture_over(targets):
    @pytest.fixture(params=[pytest.param(t, id=t.name, marks=t.marks) for t in targets])
    def each(request):
        """Runs the test on one build of one backend, and fails it if none of its kernels ran."""
        with request.param.running() as running:
            yield running
        assert running.calls, f"no kernel of {running.name} ran"

    return each
