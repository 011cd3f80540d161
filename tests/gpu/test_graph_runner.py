"""What a call computes as a graph. tests/cuda_mock/ has what it costs."""

import contextlib
import copy

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import attnfast
from attnfast import heuristics
from attnfast.runtime.gpu import buckets
from tests.fused import test_mischief as mischief
from tests.fused.common import assert_as_eager, infer
from tests.fused.test_results import RESTS, WRITES, Step, results_of
from tests.fused.test_spellings import runs
from tests.spellings import STEPS, Decoder, Spelling, decoder_spellings
from tests.targets import triton
from tests.targets.base import fixture_over

pytestmark = pytest.mark.gpu
target = fixture_over([triton.ON_GPU])


@pytest.fixture(autouse=True)
def _calls_of_any_size_are_served(monkeypatch, any_gpu, small_problems_count):
    monkeypatch.setattr(heuristics, "SMALLEST_WORK_ON_A_GPU", 0)
    monkeypatch.setattr(heuristics, "FEWEST_OPERATORS_OF_A_GRAPH", 0)


@settings(max_examples=4, phases=[Phase.generate])  # each takes a capture, so none is shrunk
@given(decoder_spellings, runs, st.integers(0, 99))
def test_any_mixture_of_spellings(spelling, run, seed):
    assert " scores" in assert_as_eager(Decoder(spelling, seed).cuda(), run, calls=1)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=12, phases=[Phase.generate])
@given(
    st.sampled_from([x for x in mischief.MISCHIEF if "numpy" not in x]),
    st.sets(st.integers(0, STEPS - 1), min_size=1),
)
def test_any_mischief_between_steps(name, steps):
    model = Decoder().cuda()
    model.between = mischief.between(name, steps)
    assume((report := mischief.check(model, infer)) is not None)
    assert "tanh scores" in report


@pytest.mark.parametrize(
    "names",
    [
        ["its input", "views", "equal copies", "what never changes", "another layout", "nothing"],
        ["constants", "a size", "random numbers", "state on the module", "an edited part"],
    ],
    ids=["views", "effects"],
)
def test_results_are_like_eagers(names):
    def rest(*given):
        return [x for name in names for x in RESTS[name](*given)]

    *expected, _ = results_of(rest, contextlib.nullcontext, trains=False, device="cuda")
    *actual, report = results_of(rest, attnfast.fused, trains=False, device="cuda")
    torch.testing.assert_close(actual[0], expected[0])
    assert actual[1] == expected[1] and "one graph (4x)" in report


def test_a_function_of_torch_that_is_replaced_works_once(monkeypatch):
    monkeypatch.setattr(functional, "linear", lambda x, weight, bias=None: x @ weight.T / 2)
    assert "one graph" in assert_as_eager(Decoder().cuda(), infer, calls=1)


@pytest.mark.parametrize("options", [{}, {"num_layers": 2}, {"bidirectional": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
@torch.no_grad()
def test_a_step_sees_the_true_shapes_of_a_networks_state(kind, options):
    def rest(step, _, context, __):
        output, state = step.network(context[None])
        states = state if kind is torch.nn.LSTM else [state]
        return [output, *[x * x.dim() + x.shape[1] for x in states]]

    step, state, keys = Step(rest), torch.randn(3, 8).cuda(), torch.randn(3, 5, 8).cuda()
    step.network = kind(8, 4, **options)
    expected = step.cuda()(state, keys)
    with attnfast.fused(step) as report:
        for _ in range(6):
            torch.testing.assert_close(step(state, keys), expected)
    assert "one graph" in str(report) and "passed over" not in str(report)


def test_a_step_on_the_kernels(target):
    model = Decoder(Spelling(term="coverage", cell="LSTM 2")).cuda()
    with torch.no_grad():
        with attnfast.use_backend("reference"):
            expected = infer(model)
        with attnfast.fused(model) as report:
            torch.testing.assert_close(infer(model), expected)
    assert {"linear", "cell", "scores"} <= target.kernels_run and "one graph" in str(report)


@torch.no_grad()
def test_a_projection_is_skipped_only_while_its_inputs_keep_their_bytes(target, monkeypatch):
    monkeypatch.setattr(heuristics, "SMALLEST_SKIPPED", 4 * 5 * 8 * 8)
    step, seen = Step(lambda _, __, context, ___: context).cuda(), []
    state, keys = target.randn(4, 8), target.randn(4, 5, 8)

    def is_projected(keys):
        """A projection that is skipped leaves the kept one as it was, here spoilt."""
        (bucket,) = buckets._kept.values()
        (product,) = [x for x in bucket.executable.program.once if x.name == "linear"]
        kept = bucket.buffers[product.results[0].buffer]
        expected, before = copy.deepcopy(step)(state, keys), kept.clone()
        kept.fill_(torch.nan)
        if is_skipped := step(state, keys).isnan().any():
            kept.copy_(before)
        torch.testing.assert_close(step(state, keys), expected)
        return not is_skipped

    edited = [keys[3].t(), step.of_keys.weight, step.of_keys.bias[:, None]]
    with attnfast.fused(step) as report:
        for _ in range(5):
            step(state, keys)
        for write, tensor in zip(["in place", "data", "data"], edited, strict=True):
            WRITES[write](tensor, 7)
            seen += [is_projected(keys), is_projected(keys.clone())]
        torch.testing.assert_close(step(state[:3], keys[:3]), copy.deepcopy(step)(state, keys)[:3])
    assert seen == [True, False] * 3 and "projection of the keys" in str(report)
