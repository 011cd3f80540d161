"""What a token costs in launches and waits."""

import math

import pytest
import torch

import attnfast
from attnfast import heuristics
from attnfast.cli import selftest
from attnfast.heuristics import SYNC_INTERVAL
from attnfast.runtime.triton import TritonExecutable
from benchmarks import plain_steps
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import TOKEN_COUNT, Translator, log_of, token_replays, tutorial

WAITS = math.ceil(TOKEN_COUNT / SYNC_INTERVAL)  # the checks for finished sentences, and the results


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_token_of_the_translator(backend):
    model = Translator()
    with attnfast.use_backend(backend):
        for sentences, length, most in [(1, 30, 10), (1, 400, 10), (64, 30, 14)]:
            search = model.searcher(sentences, length)
            kernels, later = log_of(search).captured, log_of(search)
            replays = token_replays(later)
            assert len(replays) == TOKEN_COUNT and replays[0] <= most
            token = kernels[-replays[0] :]
            assert any("attnfast" in name for name in token) == (backend == "cuda")
            assert token[-2:] == ["top_tokens", "advance"]
            assert ({"cell", "shortlist"} <= {*token}) == (sentences == 1)
            assert any("cublas" in name for name in token) == (sentences == 64)


@pytest.mark.parametrize(
    "options", [{"beam": 1}, {"beam": 5}, {"temperature": 1, "top_k": 9, "top_p": 0.9}], ids=str
)
def test_a_token_of_a_plain_step(options):
    search = tutorial(**options)
    assert ("draw_tokens" in log_of(search).captured) == ("temperature" in options)
    replays = token_replays(log_of(search))
    assert len(replays) == TOKEN_COUNT and replays[0] <= 12


@pytest.mark.parametrize(
    "options",
    [{}, {"no_repeat_ngram": 2, "prefix": [[4], [], [5, 6]], "forbidden": [3]}, {"beam": 33}],
    ids=["plain", "constrained", "wider than the kernels"],
)
def test_a_kept_graph_runs_no_step_and_waits_only_to_ask(monkeypatch, options):
    model = plain_steps.Tutorial().cuda()
    tutorial(model, 3, **options)()
    monkeypatch.setattr(TritonExecutable, "run", None)
    log = log_of(tutorial(model, 3, **options))
    assert len(log("wait")) == len(log("download")) == WAITS and len(log("upload")) == 1
    assert not log("capture") and len(log.kernels) <= 3  # which bring in the state


def test_a_step_as_written_has_the_kernels_of_the_search_too(monkeypatch):
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_FIRST_CAPTURE", 5000)
    log = log_of(tutorial(sentences=3))
    assert log.kernels.count("top_tokens") == log.kernels.count("advance") == TOKEN_COUNT
    assert len(log("wait")) == WAITS and len(log.kernels) < 25 * TOKEN_COUNT and not log("replay")


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_outputs_add_no_wait(cuda_graph):
    model = plain_steps.Tutorial().cuda()
    model.step = lambda *given: (*(new := plain_steps.Plain.step(model, *given)), new[0])
    search = tutorial(model, 2, cuda_graph=cuda_graph)
    search()
    log = log_of(search)
    assert len(log("wait")) == WAITS and bool(log("replay")) == cuda_graph


def test_the_reference_uses_no_kernel_of_ours():
    with attnfast.use_backend("reference"):
        assert not log_of(tutorial())("replay")
        log = log_of(tutorial(cuda_graph=True))
    assert token_replays(log)[0] > 50 and "advance" not in log.captured


@pytest.mark.parametrize(("keys", "is_compiled"), [(1300, False), (1400, True)])
def test_without_a_graph_only_a_large_step_is_compiled(monkeypatch, keys, is_compiled):
    monkeypatch.setattr(torch, "equal", lambda *_: True)  # no kernel writes its answer here
    log = log_of(tutorial(sentences=8, keys=keys, cuda_graph=False))
    assert any("scores_kernel" in name for name in log.kernels) == is_compiled


def test_attnfast_check_reaches_each_kernel_of_a_search():
    with machine.watched() as log:
        faults = selftest.search_faults(torch.device("cuda", 0))
    assert len(faults) == 4 and all("gave []" in fault for fault in faults)  # as no kernel runs
    kernels = {"embed", "linear", "cell", "shortlist", "top_tokens", "draw_tokens", "advance"}
    assert kernels <= {*log.captured}
