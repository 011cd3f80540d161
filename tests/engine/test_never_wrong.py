"""Whatever a step does, and whatever changes between searches, results are those as written."""

import contextlib
import functools
import gc
import inspect
import itertools
import logging
import random
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import attnfast
from attnfast import heuristics
from attnfast.capture import cache
from attnfast.decoding import native_loop
from tests.decoding import toy
from tests.decoding.toy import assert_same
from tests.engine.common import as_written, check_search, native_steps, search

pytestmark = pytest.mark.usefixtures("captures_at_once")
SCALE, CALLS = 1.0, 0


def squash(x, by=1.0):
    return (x * by).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.output = nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9)
        self.gru, self.drop = nn.GRU(6, 6), nn.Dropout()
        self.settings, self.factors = types.SimpleNamespace(gain=1.0), [1.0]
        self.register_buffer("shift", torch.zeros(6))
        self.eval().requires_grad_(False)

    def step(self, tokens, hidden):
        x = self.drop(self.mix(self.embed(tokens) + hidden)) * self.settings.gain + self.shift
        x = squash(x * SCALE * self.factors[-1]).flatten(0, 1)[None]
        hidden = self.gru(x, hidden.flatten(0, 1)[None])[1].view_as(hidden)
        return hidden * 3, hidden


def negated(function):
    return functools.wraps(function)(lambda *given, **options: -function(*given, **options))


def on_linears(call):
    return lambda module, *x: -call(module, *x) if type(module) is nn.Linear else call(module, *x)


class Negation(nn.Module):
    def forward(self, x):
        return -x


def subclass(**members):
    return type("Changed", (nn.Linear,), members)


def replaced(holder, name, value):
    return lambda m, patch, _: patch.setattr(holder(m), name, value(m), raising=False)


def hooked(register):
    return lambda m, _, stack: stack.callback(register(m).remove)


def edited(edit):
    def change(m, _, stack):
        edit(m)
        stack.callback(edit, m)

    return change


def on_mix(module, _, result):
    return -result if isinstance(module, nn.Linear) else None


everywhere, this_module = nn.modules.module, lambda _: inspect.getmodule(squash)
# Each is undone afterwards, so that one capture meets them all.
CHANGES = {
    "a hook": hooked(lambda m: m.mix.register_forward_hook(on_mix)),
    "a hook on the output layer": hooked(lambda m: m.output.register_forward_hook(on_mix)),
    "a pre-hook": hooked(lambda m: m.gru.register_forward_pre_hook(lambda _, x: (-x[0], x[1]))),
    "a global hook": hooked(lambda _: everywhere.register_module_forward_hook(on_mix)),
    "the class's forward": replaced(
        lambda _: nn.Linear, "forward", lambda _: negated(nn.Linear.forward)
    ),
    "the class's call": replaced(
        lambda _: nn.Linear, "__call__", lambda _: negated(nn.Module.__call__)
    ),
    "every module's call": replaced(
        lambda _: nn.Module, "__call__", lambda _: on_linears(nn.Module.__call__)
    ),
    "a module's forward": replaced(lambda m: m.mix, "forward", lambda m: negated(m.mix.forward)),
    "a module's class": replaced(
        lambda m: m.mix, "__class__", lambda _: subclass(forward=negated(nn.Linear.forward))
    ),
    "a weight as a property": replaced(
        lambda _: nn.Linear, "weight", lambda _: property(lambda x: -x._parameters["weight"])
    ),
    "a shadowed weight": lambda m, patch, _: patch.setitem(vars(m.mix), "weight", -m.mix.weight),
    "a shadowed output weight": lambda m, patch, _: patch.setitem(
        vars(m.output), "weight", -m.output.weight
    ),
    "a shadowed submodule": lambda m, patch, _: patch.setitem(vars(m), "drop", Negation()),
    "torch's linear": replaced(
        lambda _: functional, "linear", lambda _: negated(functional.linear)
    ),
    "torch's embedding": replaced(lambda _: torch, "embedding", lambda _: negated(torch.embedding)),
    "a method of tensors": replaced(lambda _: torch.Tensor, "tanh", lambda _: negated(torch.tanh)),
    "a submodule": replaced(lambda m: m, "drop", lambda _: Negation()),
    "a parameter": replaced(
        lambda m: m.mix, "weight", lambda m: nn.Parameter(-m.mix.weight, False)
    ),
    "a parameter of a GRU": replaced(
        lambda m: m.gru, "weight_hh_l0", lambda m: nn.Parameter(-m.gru.weight_hh_l0, False)
    ),
    "no bias": replaced(lambda m: m.mix, "bias", lambda _: None),
    "new data": replaced(lambda m: m.mix.weight, "data", lambda m: -m.mix.weight),
    "other strides": replaced(lambda m: m.mix.weight, "data", lambda m: m.mix.weight.T),
    "an edit": edited(lambda m: m.mix.weight.neg_()),
    "an edit through data": edited(lambda m: m.output.weight.data.neg_()),
    "an edit through NumPy": edited(lambda m: np.negative(*[m.embed.weight.numpy()] * 2)),
    "a buffer": replaced(lambda m: m, "shift", lambda _: torch.ones(6)),
    "training": replaced(lambda m: m.drop, "training", lambda _: True),
    "an attribute": replaced(lambda m: m.settings, "gain", lambda _: -1.0),
    "a list": replaced(lambda m: m, "factors", lambda _: [1.0, -1.0]),
    "a global": replaced(this_module, "SCALE", lambda _: -1.0),
    "a function": replaced(this_module, "squash", lambda _: negated(squash)),
    "a function's default": replaced(lambda _: squash, "__defaults__", lambda _: (-1.0,)),
    "a function's code": replaced(
        lambda _: squash, "__code__", lambda _: (lambda x, by: -x).__code__
    ),
}


def test_what_changes_between_two_searches_shows(cpu, monkeypatch):
    model, first = Model(), torch.randn(2, 6)
    _, before = (check_search(model.step, first, model.output) for _ in range(2))
    assert native_steps(cpu) == 10
    monkeypatch.setattr(cache.Captures, "is_due", False)
    missed = []
    for name, change in CHANGES.items():
        model = Model()
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            change(model, patch, stack)
            with as_written(), torch.random.fork_rng():
                expected = search(model.step, first, lambda x, model=model: model.output(x))
            assert expected != before, name
            try:
                assert_same(search(model.step, first, model.output), expected)
            except AssertionError:
                missed.append(name)
        native_steps(cpu)
        model = Model()
        assert search(model.step, first, model.output) == before and native_steps(cpu) == 10, name
    assert missed == []


@pytest.mark.parametrize("name", list(CHANGES)[4:16])
def test_what_was_changed_before_the_capture_shows(monkeypatch, name):
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_CAPTURE", 1000)  # one attempt is enough
    model = Model()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        CHANGES[name](model, patch, stack)
        check_search(model.step, torch.randn(2, 6), model.output, beam=1, n_best=1)
    assert cache.captures_of(model.step).attempts == (name != "every module's call")
    check_search(model.step, torch.randn(2, 6), model.output, beam=1, n_best=1)


def test_pruned_and_parametrised_weights(cpu):
    model, first = Model(), torch.randn(2, 6)
    parametrize.register_parametrization(model.mix, "weight", Negation())
    check_search(model.step, first, model.output)
    assert native_steps(cpu) == 9
    prune.random_unstructured(model.embed, "weight", 0.5)
    for _ in range(2):
        model.embed.weight_orig.neg_()
        check_search(model.step, first, model.output)


# Each is given a record of its own, and the step's features. The lambdas are one line each, and the
# functions do their deed in their last line but one.
def counts_in_a_global(record, x):
    global CALLS
    CALLS += 1
    return x


def keeps_state_on_a_module(record, x):
    record.module.last = record.module.last + x.mean()
    return x + record.module.last


def branches_late_on_a_count(record, x):
    record.count += 1
    return -x if record.count > 6 else x


@torch.library.custom_op("tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    counts_in_a_global(None, x)
    return x * CALLS


noted.register_fake(torch.empty_like)


@functools.lru_cache
def cached_noise():
    return torch.randn(6)


NEEDS_PYTHON = {
    **{
        f.__name__: f
        for f in (counts_in_a_global, keeps_state_on_a_module, branches_late_on_a_count)
    },
    "appends": lambda r, x: r.seen.append(x.sum()) or x,
    "takes from an iterator": lambda r, x: x * next(r.numbers),
    "prints": lambda r, x: print("step") or x,
    "logs": lambda r, x: logging.getLogger("user").warning("step") or x,
    "warns": lambda r, x: warnings.warn("step", stacklevel=1) or x,
    "branches on a tensor": lambda r, x: -x if x.sum() > 0 else x,
    "reads an item": lambda r, x: x * x.max().item(),
    "selects by a mask": lambda r, x: x * x[x > 0].mean(),
    "calls Python's random": lambda r, x: x * random.random(),
    "calls a Random": lambda r, x: x * r.random.uniform(0, 1),
    "calls NumPy's random": lambda r, x: x * np.random.rand(),
    "draws from a generator": lambda r, x: x * torch.rand(6, generator=r.generator),
    "reads the clock": lambda r, x: x * (time.time() > 0),
    "edits a tensor from outside": lambda r, x: x + r.module.last.add_(1),
    "updates statistics": lambda r, x: functional.batch_norm(x.mT, *r.statistics, training=True).mT,
    "calls a custom operator": lambda r, x: noted(x),
    "calls a cached function": lambda r, x: x + cached_noise(),
}


@pytest.mark.parametrize("deed", NEEDS_PYTHON)
def test_a_step_that_needs_python_runs_as_written(cpu, log, capsys, recwarn, monkeypatch, deed):
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_CAPTURE", 1000)  # one attempt is enough
    function, embed, first = NEEDS_PYTHON[deed], nn.Embedding(6, 6), torch.randn(2, 6)
    warnings.simplefilter("always")
    cached_noise()

    def outcome():
        global CALLS
        record = types.SimpleNamespace(
            count=0, seen=[], module=nn.Module(), random=random.Random(0)
        )
        record.numbers, record.module.last, CALLS = itertools.count(1), torch.zeros(()), 0
        record.generator = torch.Generator().manual_seed(0)
        record.statistics = torch.zeros(6), torch.ones(6)
        random.seed(0), np.random.seed(0), recwarn.clear(), log.clear()

        def step(tokens, hidden):
            return function(record, embed(tokens) + hidden), hidden

        effects = [search(step, first, nn.Identity()), CALLS, record.count, record.seen]
        effects += [record.module.last, record.statistics[0].tolist(), random.random()]
        noticed = [str(x.message) for x in recwarn] + log.messages
        return *effects, capsys.readouterr().out, noticed.count("step")

    with as_written():
        expected = outcome()
    assert outcome() == expected and native_steps(cpu) == 0
    (said,) = [line for line in log.messages if "runs as written" in line]
    lines, start = inspect.getsourcelines(cached_noise if "cached" in deed else function)
    assert said.endswith(
        f", at {__file__}:{start + max(len(lines) - 2, 0) * ('cached' not in deed)}"
    )


def test_a_branch_on_a_size_is_guarded(cpu):
    embed = nn.Embedding(6, 6)

    def step(tokens, state):
        hidden, history = state
        x = embed(tokens) + hidden / tokens.shape[0] + history.sum(-1, keepdim=True)
        return -x if history.shape[2] > 5 else x, (hidden, torch.cat([history, x[..., :1] / 9], -1))

    check_search(
        step, (torch.randn(2, 6), torch.zeros(2, 1)), nn.Identity(), min_length=0, max_length=[9, 7]
    )
    assert native_steps(cpu) == 1 and len(cache.captures_of(step).kept) > 1


def test_beams_that_other_code_has_set_apart_are_not_shared(cpu):
    embed = nn.Embedding(6, 6)

    def step(tokens, state):
        bias, history = state
        if history.shape[2] < 4:
            print(end="")
            bias = bias + embed(tokens)
        return embed(tokens) + bias, (bias, functional.pad(history, (0, 1)))

    for _ in range(2):
        check_search(step, (torch.randn(2, 6), torch.zeros(2, 1)), nn.Identity())
    assert cache.captures_of(step).kept[0].invariant == {1}


@pytest.mark.parametrize("look_up", ["natively", "in torch", "caught"])
def test_a_step_that_raises_late_raises_its_own_error(cpu, look_up):
    table = torch.randn(7, 6)

    def step(tokens, count):
        try:
            x = (
                table.take(count[..., None] * 6 + torch.arange(6))
                if look_up == "in torch"
                else functional.embedding(count, table)
            )
        except IndexError:
            if look_up != "caught":
                raise
            x = -table[0]
        return x + table[tokens], count.add_(1)

    def outcome():
        try:
            return search(step, torch.zeros(2).long(), nn.Identity(), no_repeat_ngram=3)
        except (IndexError, RuntimeError) as error:
            return str(error)

    with as_written():
        expected = outcome()
    assert outcome() == expected and isinstance(expected, str) == (look_up != "caught")
    assert native_steps(cpu) == (1 if look_up == "in torch" else 6)


@pytest.mark.parametrize("failure", ["negative index", "negative index, without kernels", "caught"])
def test_a_step_that_fails_after_drawing_draws_the_same_as_written(log, monkeypatch, failure):
    if "without" in failure:
        monkeypatch.setattr(native_loop, "can_serve", lambda _: False)
    table = torch.randn(6, 6)

    def caught(count):
        try:
            return table[count]
        except IndexError:
            return -table[0]

    def step(tokens, count):
        noise = torch.rand(*tokens.shape, 6)
        x = caught(count) if failure == "caught" else table[4 - count]
        return x + table[tokens] + noise, count + 1

    check_search(step, torch.zeros(2).long(), nn.Identity())
    assert ("catches exceptions" if failure == "caught" else "captured the step") in log.text


def test_the_callers_state_is_never_edited(cpu):
    embed, first = nn.Embedding(6, 6), torch.randn(2, 6)
    before = first.clone()

    def step(tokens, hidden):
        return hidden.mul_(0.5).add_(embed(tokens)), hidden

    for _ in range(2):
        check_search(step, first, nn.Identity(), beam=1, n_best=1)
    assert torch.equal(first, before) and native_steps(cpu) == 10


@pytest.mark.parametrize("place", ["in the state", "in a closure"])
def test_a_stale_memory_raises(cpu, place):
    decoder, batch = toy.Decoder(), toy.sources(2)
    first = decoder.first_state(batch)

    def step(tokens, hidden):
        features, new = decoder.step(tokens, {**first, "hidden": hidden})
        return features, new["hidden"]

    call = (step, first["hidden"]) if place == "in a closure" else (decoder.step, first)
    for _ in range(2):
        search(*call, decoder.output)
    assert native_steps(cpu) >= 9
    decoder.attention.key_proj.weight.neg_()
    with pytest.raises(RuntimeError, match="out of date"):
        search(*call, decoder.output)


def test_another_class_in_a_closure_shows(cpu, monkeypatch):
    embed = nn.Embedding(6, 6)

    def make(sign):
        class Sign:
            value = sign

        return Sign

    def searched(kind):
        return check_search(
            lambda t, x: (embed(t) * kind.value + x, x), torch.ones(2, 6), nn.Identity()
        )

    searched(make(1))
    (captures,) = [x[True] for x in cache._of_code.values()]
    monkeypatch.setattr(cache.Captures, "is_due", False)
    gc.collect()
    for _ in range(5):
        searched(make(-1))
    assert len(captures.kept) == 1


def test_several_threads_share_a_step():
    models, first = [Model() for _ in range(3)], torch.randn(2, 6)
    for at, model in enumerate(models):
        model.mix.weight *= at + 1
    with as_written():
        expected = [search(model.step, first, model.output) for model in models]

    def searches(model):
        torch.set_num_threads(2)
        return [search(model.step, first, model.output) for _ in range(30)]

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        for results, wanted in zip(pool.map(searches, models), expected, strict=True):
            for result in results:
                assert_same(result, wanted)
    torch.set_num_threads(threads)
    assert 1 <= len(cache.captures_of(models[0].step).kept) <= 2


def test_a_block_changes_nothing_and_a_mode_sees_the_step_as_written(cpu):
    model, first = Model(), torch.randn(2, 6)
    expected = check_search(model.step, first, model.output)
    with attnfast.fused(model):
        assert_same(search(model.step, first, model.output), expected)
    native_steps(cpu)
    with torch.overrides.BaseTorchFunctionMode():
        assert_same(search(model.step, first, model.output), expected)
    assert native_steps(cpu) == 0
