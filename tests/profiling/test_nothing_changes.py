"""A profile leaves all as it was, also when its runs fail."""

import collections
import copy
import dataclasses
import gc
import os
import pkgutil
import random
import resource
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import backends
from attnfast.core import events
from attnfast.profiling import comparison, machine
from attnfast.profiling.inspection import Inspection
from attnfast.profiling.recorder import Recorder, torch_profiler
from attnfast.profiling.snapshot import Snapshot
from attnfast.runtime.state import thread
from attnfast.support.collector import no_collection
from tests.profiling import decoders
from tests.profiling.decoders import WIDTH, Model, line_of
from tests.pytorch.common import needs_jit

CPU = torch.device("cpu")


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor
    steps: int = 0


class Output(dict):
    """As the outputs of `transformers`."""

    update = None


def state_of(x):
    """Everything within, by identity and by value."""
    if isinstance(x, np.ndarray | collections.deque | Cache):
        return id(x), repr(x)
    if isinstance(x, np.random.Generator):
        return repr(x.bit_generator.state)
    if isinstance(x, torch.Tensor):
        return id(x), x.data_ptr(), repr(x.tolist()), x.requires_grad, state_of(x.grad)
    if isinstance(x, torch.Generator):
        return x.get_state().tolist()
    if isinstance(x, nn.Module):
        return id(x), state_of(vars(x)), dict(vars(type(x)))
    if isinstance(x, dict | list | tuple):
        return id(x), [
            (k, state_of(y)) for k, y in (x.items() if isinstance(x, dict) else enumerate(x))
        ]
    return copy.copy(x) if isinstance(x, set) else x


def state_of_the_process():
    seeds = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
    ours = events.current, thread.trial, thread.is_uncounted, backends.forced.name
    limit, modes = resource.getrlimit(resource.RLIMIT_DATA), torch.is_grad_enabled()
    return seeds, ours, limit, modes, dict(vars(nn.Module)), dict(os.environ)


@pytest.mark.parametrize("end", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("has_trained", [False, True])
def test_training_with_an_optimiser_changes_nothing(has_trained, end):
    model = Model(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())).eval()
    model.decoder.cell.register_forward_hook(lambda *_: None)
    model.losses, model.generator = [], torch.Generator()
    optimiser, train, draws = torch.optim.Adam(model.parameters()), decoders.training(model), set()

    def run():
        draws.add((torch.rand(()).item(), random.random(), np.random.rand()))
        model.losses.append(torch.rand((), generator=model.generator))
        model.train().zero_grad(set_to_none=len(model.losses) % 2)
        train()
        optimiser.step()
        optimiser.param_groups[0]["lr"] *= 0.9
        if end and len(model.losses) > 2:
            raise end

    if has_trained:
        train()
        optimiser.step()
    attnfast.profile(nn.Identity(), int)  # whose imports may set variables of the environment
    watched = [model, optimiser.state, optimiser.param_groups]
    before = state_of(watched), state_of_the_process()
    if end is KeyboardInterrupt:
        with pytest.raises(end):
            attnfast.profile(model, run)
    else:
        (result,) = attnfast.profile(model, run).to_dict()["runs"]
        assert bool(result["fused_error"]) == bool(end)
    assert (state_of(watched), state_of_the_process()) == before
    assert len(draws) == 1


EDITS = [
    lambda x: x.layer.weight.data.mul_(2),
    lambda x: x.layer.weight.data.fill_(float("nan")),
    lambda x: setattr(x.layer.weight, "data", torch.ones(5)),
    lambda x: setattr(x.layer, "bias", nn.Parameter(torch.ones(2))),
    lambda x: x.layer.bias.requires_grad_(False),
    lambda x: x.zero_grad(),
    lambda x: x.zero_grad(set_to_none=False),
    lambda x: x.double(),
    lambda x: x.eval(),
    lambda x: x.register_forward_hook(print),
    lambda x: x.register_buffer("new", torch.ones(1), persistent=False),
    lambda x: x.cache["keys"][0].add_(1),
    lambda x: x.cache["keys"].append(3),
    lambda x: setattr(x, "steps", 1 + getattr(x, "steps", 0)),
    lambda x: torch.inference_mode()(x.frozen.zero_)(),
    lambda x: x.others[0].append(1),
    lambda x: x.others[1].fill(2),
    lambda x: x.others[2].random(),
    lambda x: (x.others[3].keys.neg_(), setattr(x.others[3], "steps", 1)),
    lambda x: x.others[4].__setitem__("more", 1),
]


@given(st.lists(st.sampled_from(EDITS), max_size=6))
def test_any_edits_are_undone(edits):
    model = nn.ModuleDict({"layer": nn.Linear(2, 2)})
    model.layer(torch.ones(2)).sum().backward()
    model.cache, model.frozen = {"keys": [torch.ones(2)]}, torch.inference_mode()(torch.ones)(2)
    model.expanded = torch.full([1], float("nan")).expand(3)
    model.others = [collections.deque([0]), np.zeros(2), np.random.default_rng(0)]
    model.others += [Cache(torch.zeros(2)), Output(first=1)]
    before, snapshot = state_of(model), Snapshot([model], CPU)
    for edit in edits:
        edit(model)
    snapshot.restore()
    assert state_of(model) == before


def test_a_backward_pass_that_was_pending_still_runs():
    model = Model()
    loss = model.decoder(*decoders.inputs(model, 5)).sum()
    expected = torch.autograd.grad(loss, model.decoder.cell.weight_hh, retain_graph=True)
    attnfast.profile(model, decoders.training(model))
    loss.backward()
    assert torch.equal(model.decoder.cell.weight_hh.grad, *expected)


def test_odd_attributes_are_no_obstacle_and_sparse_gradients_are_kept():
    model, nest = nn.Embedding(5, 3, sparse=True), []
    for _ in range(5000):
        nest = [nest]
    model.odd = [nest, torch.zeros(1).expand(10**6, 10**6), torch.ones(2).to_mkldnn()]
    model.odd += [
        torch.full([1], complex("nan")).expand(3),
        torch.ones(2, 0),
        torch.tensor(1j).conj(),
    ]
    model(torch.tensor([1])).sum().backward()
    expected = model.weight.grad.to_dense()
    with warnings.catch_warnings(action="error"):
        decoders.measured(model, lambda: model(torch.tensor([2])).sum().backward())
    assert torch.equal(model.weight.grad.to_dense(), expected)


@needs_jit
def test_a_scripted_part_is_served_around_and_kept():
    model = Model(torch.jit.script(nn.BatchNorm1d(WIDTH)))
    before = copy.deepcopy(model.state_dict())
    result = decoders.measured(model, decoders.training(model))
    assert "decoder.extras.0" in result["fused_parts"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None for x in model.parameters())


def test_what_a_run_reaches_beside_the_model_is_kept_and_a_schedule_never_runs_out():
    class Trainer:
        def __init__(self):
            self.encoder, self.decoder = nn.Linear(2, 2), nn.Linear(2, 2)
            self.optimiser = torch.optim.SGD(
                [*self.encoder.parameters(), *self.decoder.parameters()]
            )
            self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimiser, 0.1, total_steps=5)
            self.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
            self.generator, self.inputs = torch.Generator(), torch.ones(2, requires_grad=True)

        def step(self):
            noisy = self.inputs + torch.rand(2, generator=self.generator)
            self.scaler.scale(self.decoder(self.encoder(noisy)).sum()).backward()
            self.scaler.step(self.optimiser), self.scaler.update(), self.schedule.step()

    def state():
        own = trainer.encoder, trainer.generator, trainer.inputs
        return [*map(state_of, own)], repr(
            [x.state_dict() for x in list(vars(trainer).values())[2:5]]
        )

    trainer = Trainer()
    before = state()
    decoders.measured(trainer.decoder, lambda: trainer.step())
    assert state() == before


def test_one_thing_that_cannot_be_undone_is_named_and_stops_no_other():
    class Growing(list):
        clear = None

    model = nn.Linear(1, 1)
    model.lists = [[], Growing(), []]
    snapshot = Snapshot([model], CPU)
    for each in model.lists:
        each.append(1)
    with pytest.warns(RuntimeWarning, match="could not undo all that its runs changed: TypeError"):
        snapshot.restore()
    assert model.lists == [[], [1], []]


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_worker_has_no_limit_of_ours():
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    with machine.within_free_memory(CPU):
        assert resource.getrlimit(resource.RLIMIT_DATA) != usual
        if (child := os.fork()) == 0:
            os._exit(resource.getrlimit(resource.RLIMIT_DATA) != usual)
    assert os.waitpid(child, 0)[1] == 0


def test_a_run_that_fails_is_reported_in_its_row_and_the_others_go_on(monkeypatch):
    def broken():
        raise KeyError("no such word")

    def too_large():
        return torch.empty(1 << 30, dtype=torch.uint8)  # which Linux would grant

    def only_in_eager():
        if backends.forced.name == "reference":
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(machine, "free_bytes", lambda _: 1 << 29)
    layer = nn.Linear(2, 2)
    runs = {1: broken, 2: too_large, 3: only_in_eager, 4: lambda: layer(torch.ones(2))}
    profile = attnfast.profile(layer, runs)
    results, lines = profile.to_dict()["runs"], str(profile).split("\n\n")[1].splitlines()[1:]
    assert [(x["eager_ms"] is None, x["fused_ms"] is None) for x in results] == [
        *[(True, True)] * 2,
        (True, False),
        (False, False),
    ]
    assert "eager and fused: KeyError: 'no such word', at " in lines[0]
    assert lines[0].endswith(line_of(broken, "raise"))
    assert lines[1].endswith("eager and fused: out of memory")
    assert lines[2].endswith("  eager: out of memory")
    assert results[3]["eager_parts"]["Linear"] > 0


def test_a_run_that_is_too_long_to_trace_still_has_its_totals(monkeypatch):
    monkeypatch.setattr(comparison, "MOST_TRACED_OPERATORS", 180)
    runs = {n: lambda n=n: [torch.ones(1) for _ in range(n)] for n in (9, 10)}
    within, beyond = attnfast.profile(nn.Identity(), runs).to_dict()["runs"]
    assert within["eager_parts"] and not beyond["eager_parts"] and beyond["eager_ms"] > 0
    assert "about 200 operators are too many to trace: the most is 180" in beyond["eager_error"]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_the_guess_at_a_long_networks_trace_is_near_its_size(trains, is_packed):
    network, x = nn.GRU(2, 2, 2, batch_first=True, bidirectional=True), torch.ones(1, 50, 2)
    x = nn.utils.rnn.pack_sequence([x[0]]) if is_packed else x

    def run():
        with torch.set_grad_enabled(trains):
            last = network(x)[1].sum()
        return trains and last.backward()

    seen, recorder = Inspection(network, CPU), Recorder(network, counts_work=True)
    with seen.watching():
        run()
    with recorder.installed(), torch_profiler(CPU, with_shapes=True) as profiler:
        run()
    assert 0.5 < seen.operators / len(profiler.profiler.kineto_results.events()) < 2


@pytest.mark.parametrize(
    "name", ["torch.autograd._enable_record_function", "torch._C._dynamo.eval_frame._FrameAction"]
)
def test_a_torch_without_a_name_that_tracing_needs_still_gives_totals(monkeypatch, name):
    network = nn.GRU(1, 1)
    monkeypatch.setattr("attnfast.capture.cache.Engine.failure", "this test needs no capture")
    owner, _, attribute = name.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)
    profile = attnfast.profile(network, torch.no_grad()(lambda: network(torch.ones(3, 1))))
    (result,) = profile.to_dict()["runs"]
    assert result["eager_ms"] > 0 and attribute in result["eager_error"]


def test_no_trace_waits_for_the_collector():
    gc.collect()

    def count():
        return sum(type(x) is torch.autograd.profiler.profile for x in gc.get_objects())

    with no_collection():
        before = count()
        decoders.measured(nn.Identity(), int)
        assert count() == before


def test_totals_are_timed_with_nothing_watching(monkeypatch):
    is_watched, now = [], [0.0]

    def run():
        modes = torch._C._len_torch_function_stack()
        is_watched.append(events.is_profiling() or nn.Module._compiled_call_impl or modes)
        now[0] += 1 if is_watched[-1] else 0.001

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(machine, "rates_of", lambda *_: None)
    result = decoders.measured(nn.Identity(), run)
    assert any(is_watched) and result["eager_ms"] == result["fused_ms"] == pytest.approx(1)
