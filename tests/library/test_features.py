"""What a backend lacks is composed or refused, and a kernel never misreads what it is given."""

import contextlib
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import attnfast
from attnfast import backends, reference
from attnfast.backends.base import Problem
from attnfast.core import arguments, operators, torch_internals
from attnfast.core.operands import ACTIVATIONS, DOT, KERNEL_KINDS, KINDS
from tests.conformance.common import random_mask
from tests.targets.base import forget_backends


@contextlib.contextmanager
def without(*features):
    backend = backends.load("cpu")
    forget_backends()
    with mock.patch.dict(vars(backend), features=backend.features - set(features)):
        yield
    forget_backends()


def everything(mask, activation="tanh"):
    def run(query, key, value, weight, bias):
        torch.manual_seed(0)
        memory = attnfast.prepare(key, value, weight, key_lengths=[5, 3], activation=activation)
        return memory.attend(query, mask=mask, key_bias=bias, dropout_p=0.2, need_weights=True)

    return run


def inputs_of(target):
    return target.inputs(2, 3, 5, 8, 6) | {"bias": target.randn(2, 3, 5, 8)}


@pytest.mark.parametrize("feature", ["attend", "attend_backward", "live", "mask", "dropout"])
def test_attention_is_composed_around_the_scores_kernel(cpu, feature):
    inputs = inputs_of(cpu)
    inputs["key"][1, 3:] = torch.nan
    with without(feature):
        cpu.check(everything(random_mask(cpu, 2, 3, 5)), inputs)
    assert {call[0] for call in cpu.calls} == {"cache_keys", "scores", "scores_backward"}


@pytest.mark.parametrize("features", [["key_bias"], ["relu"], ["attend", "scores"]], ids=str)
def test_what_cannot_be_composed_is_refused(cpu, features):
    run, inputs = everything(None, "relu"), inputs_of(cpu)
    expected = run(**inputs)
    cpu.calls[:] = ["ran"]
    with without(*features):
        with pytest.raises(RuntimeError, match=f"'cpu' cannot serve .* lacks {features[-1]}"):
            run(**inputs)
        with (
            mock.patch.object(backends.forced, "name", None),
            pytest.warns(RuntimeWarning, match=f"reference.* lacks {features[-1]}"),
        ):
            torch.testing.assert_close(run(**inputs), expected)
    assert cpu.calls == ["ran"]


@pytest.mark.parametrize("name", ["cpu", "triton", "cuda"])
def test_every_backend_declares_only_what_exists(name):
    backend = backends.load(name)
    cpu_only = {"key_cache", "history", "filters", "group_vectors", "score_bias", DOT}
    assert {*KINDS, *ACTIVATIONS, DOT} - backend.features == (set() if name == "cpu" else cpu_only)


def test_the_native_record_has_the_same_axes():
    source = (Path(__file__).parents[2] / "csrc/common/problem.h").read_text()
    native = dict(re.findall(r'X\((\w+), "(.*?)"', source))
    del native["workspace"]
    assert native == {name: KERNEL_KINDS[name].axes for name in native} and set(KINDS) < set(native)


def test_an_unknown_activation_is_an_error_at_every_level():
    x = torch.ones(1, 2, 4)
    operands = {"query": x, "key": x, "score_vector": x[0, 0]}
    with pytest.raises(ValueError, match="gelu"):
        reference.scores(*operands.values(), "gelu", 0.0)
    with pytest.raises(NotImplementedError, match="lacks gelu"):
        operators.scores(*map(operands.get, KINDS), "gelu", 0.0, "cpu")
    with pytest.raises(ValueError, match="gelu"):
        backends.load("cpu").run("scores", Problem(1, 2, 2, 4, 0, x.dtype, "gelu", 0.0), operands)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"key": torch.ones(1, 1, 4)}, "key has the wrong shape"),
        ({"query": torch.ones(1, 4)}, "query has the wrong shape"),
        ({"key": torch.ones(1, 2, 4).half()}, "key has the wrong dtype"),
        ({"scores": torch.ones(1, 2, 2).double()}, "scores has the wrong dtype"),
        ({"key": None}, "key is not a tensor"),
        ({"keys": torch.ones(1)}, "no operand is named keys"),
    ],
)
def test_the_native_module_refuses_what_a_kernel_would_misread(change, words):
    x = torch.ones(1, 2, 4)
    tensors = {"query": x, "key": x, "score_vector": x[0, 0], "scores": torch.ones(1, 2, 2)}
    problem = Problem(1, 2, 2, 4, 0, x.dtype, "tanh", 0.0)
    with pytest.raises(ValueError, match=words):
        backends.load("cpu").run("scores", problem, tensors | change)


def test_a_step_that_differs_from_the_last_is_checked_and_laid_out_anew(cpu):
    query, key, value, weight = cpu.inputs(2, 4, 5, 8, 6).values()
    memory, mask = attnfast.prepare(key, value, weight), random_mask(cpu, 2, 5)
    good = [query[:, 0], query[:, 1], query[:, 0].T.contiguous().T, query[:1, 0], query]
    bad = [query[:, 0].double(), query[:, 0].to_sparse(), query[:, 0].to("meta"), None]
    for other in good:
        memory.attend(query[:, 0])
        expected = attnfast.additive_attention(other, key, value, weight)
        torch.testing.assert_close(memory.attend(other), expected)
    for options in [*({"query": x} for x in bad), {"mask": mask.float()}, {"mask": mask[:, :4]}]:
        memory.attend(query[:, 0], mask=mask)
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            memory.attend(**{"query": query[:, 0], "mask": mask} | options)


@attnfast.use_backend("cpu")  # the fixture would keep every tensor
def test_a_repeated_call_skips_its_checks_and_keeps_no_tensor():
    shapes = {"query": (2, 4, 8), "key": (2, 5, 8), "value": (2, 5, 6), "weight": (8,)}
    first, second = ({name: torch.randn(x) for name, x in shapes.items()} for _ in range(2))
    second["key"].requires_grad_()
    with attnfast.use_backend("reference"):
        expected = attnfast.additive_attention(**second)[0]
    attnfast.additive_attention(**first)
    alive = [weakref.ref(x) for x in first.values()]
    del first
    assert not any(tensor() is not None for tensor in alive)
    with mock.patch.object(arguments, "check_keys", side_effect=AssertionError):
        context = attnfast.additive_attention(**second)[0]
    torch.testing.assert_close(context, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), second["key"]) for x in (context, expected))
    )


@pytest.mark.parametrize("name", ["query", "key", "value", "weight", "mask"])
def test_a_call_that_differs_from_an_earlier_one_is_checked_and_laid_out_anew(cpu, name):
    usual = cpu.inputs(2, 4, 5, 8, 6) | {"mask": random_mask(cpu, 2, 4, 5)}
    expected, x = attnfast.additive_attention(**usual), usual[name]
    strided = torch.stack([x, x], -1)[..., 0]
    for _ in range(2):
        torch.testing.assert_close(attnfast.additive_attention(**usual | {name: strided}), expected)
    for bad in (x.to(torch.int8), x.to_sparse(), x.to("meta"), x.tolist()):
        with pytest.raises((TypeError, ValueError), match=name):
            attnfast.additive_attention(**usual | {name: bad})


def test_an_earlier_call_decides_no_setting_of_a_later_one(cpu):
    inputs = cpu.inputs(2, 4, 5, 8, 6)
    for activation, slope in [("tanh", 1.0), ("leaky_relu", 0.5), ("leaky_relu", 1.0)] * 2:
        options = {"activation": activation, "negative_slope": slope}
        with attnfast.use_backend("reference"):
            expected = attnfast.additive_attention(**inputs, **options)
        torch.testing.assert_close(attnfast.additive_attention(**inputs, **options), expected)
    with pytest.raises(ValueError, match="negative_slope"):
        attnfast.additive_attention(**inputs, activation="leaky_relu", negative_slope=True)
    with torch.autocast("cpu"):
        assert attnfast.additive_attention(**inputs, **options)[0].dtype == torch.bfloat16
    with without("leaky_relu"), pytest.raises(RuntimeError, match="lacks leaky_relu"):
        attnfast.additive_attention(**inputs, **options)


def test_kernels_show_in_the_profiler_and_only_there(cpu):
    query, *inputs = (x.requires_grad_() for x in cpu.inputs(2, 1, 5, 8, 6).values())

    def train():
        attnfast.prepare(*inputs).attend(query)[0].sum().backward()

    with mock.patch.object(torch_internals, "profiled_as_operator", side_effect=AssertionError):
        train()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train()
    kernels = ("cache_keys", "attend", "attend_backward", "scores_backward")
    operators = {event.name for event in profile.events() if not event.is_user_annotation}
    assert {f"attnfast {x} kernel" for x in kernels} <= operators
