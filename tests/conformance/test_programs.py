"""The native runner and its kernels on strided tensors, on every build of the CPU kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import backends
from attnfast.capture import cache
from attnfast.runtime import definitions
from attnfast.runtime.refusal import StepFailed
from tests.engine.common import check_search, native_steps
from tests.engine.operations import check_operator, run_natively
from tests.spellings import Spelling, TokenDecoder
from tests.targets import cpu
from tests.targets.base import fixture_over
from tests.targets.remote import Remote

target = fixture_over(cpu.TARGETS)
quick = settings(max_examples=10)
widths = st.sampled_from([1, 2, 7, 16, 33, 600])
shapes = st.tuples(st.integers(1, 3), st.integers(1, 4), widths)
AWKWARD = [0.0, -0.0, 1e-42, 1e-30, 1, -1, 86.9, -87.1, 88.5, -100, -110, 3e38, math.inf, -math.inf]
AWKWARD = torch.tensor([*AWKWARD, math.nan])
ROUNDING = 1e-6


@st.composite
def tensors(draw, shape, dtype=torch.float32, broadcasts=True):
    """With its dimensions in any order in memory, perhaps with gaps, and some of size 1."""
    shape = [1 if broadcasts and draw(st.integers(0, 4)) == 4 else size for size in shape]
    order, gap = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    values = torch.randn(*[shape[dim] for dim in order], gap) * 3
    values = values > 0 if dtype == torch.bool else values.to(dtype)
    return values[..., 0].permute([order.index(dim) for dim in range(len(shape))])


@quick
@given(shapes, st.sampled_from([torch.float32, torch.int64, torch.bool]), st.data())
def test_arithmetic_and_comparisons_are_exact(target, shape, dtype, data):
    x, y = (data.draw(tensors(shape, own)) for own in (torch.float32, dtype))
    whole, mask = (data.draw(tensors(shape, own)) for own in (torch.int64, torch.bool))
    for name in "add mul div eq ne lt le gt ge".split():  # noqa: SIM905
        for pair in ((x, y), (whole, y), (y, 2), (y, 0.1)):
            is_scalar = name in ("eq", "ne", "lt", "le", "gt", "ge") and pair[1] is not y
            check_operator(f"{name}.{'Scalar' if is_scalar else 'Tensor'}", *pair, tolerance=2e-7)
    for name in ("minimum.default", "maximum.default", "sub.Tensor"):
        check_operator(name, x, whole), check_operator(name, whole, whole[:1])
    check_operator("where.self", mask, x, y), check_operator("masked_fill.Scalar", y, mask, 1)
    check_operator("rsub.Scalar", x, 1), check_operator("neg.default", whole)
    (
        check_operator("bitwise_and.Tensor", mask, mask[:1]),
        check_operator("bitwise_not.default", mask),
    )
    check_operator("bitwise_or.Tensor", mask, mask[:1]), check_operator("any.dim", mask, 1)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "exp", "log", "relu", "reciprocal"])
def test_a_function_is_right_over_all_floats(target, name):
    x = torch.cat([AWKWARD, torch.randn(999) * 30, torch.randn(999), (torch.randn(999) * 20).exp()])
    actual, expected = check_operator(f"{name}.default", x, tolerance=ROUNDING)
    # Also the tiny ones, of which a step may take the log.
    torch.testing.assert_close(actual, expected, rtol=ROUNDING, atol=1e-44, equal_nan=True)


def test_infinities_and_nan_come_out_as_in_torch(target):
    for name in ("minimum.default", "maximum.default", "lt.Tensor", "ge.Tensor", "ne.Tensor"):
        check_operator(name, AWKWARD[:, None], AWKWARD)
    rows = torch.stack(torch.meshgrid(AWKWARD, AWKWARD, indexing="ij"), -1)
    for name in ("_softmax", "_log_softmax"):
        check_operator(f"{name}.default", rows, -1, False, tolerance=ROUNDING)
    check_operator("amax.default", rows, [-1]), check_operator("sum.dim_IntList", rows, [-1])
    check_operator("bmm.default", torch.zeros(1, 1, 15), AWKWARD.expand(1, 20, 15).mT.contiguous())


@quick
@given(shapes, st.integers(-3, 2), st.booleans(), st.data())
def test_rows_along_any_dimension(target, shape, dim, keep, data):
    x = data.draw(tensors(shape))
    for name in ("_softmax", "_log_softmax"):
        check_operator(f"{name}.default", x, dim, False, tolerance=2 * ROUNDING)
    check_operator("sum.dim_IntList", x, [dim], keep, tolerance=ROUNDING * shape[dim])
    check_operator("mean.dim", x, [dim], keep, tolerance=ROUNDING)
    check_operator("amax.default", x, [dim], keep)


@quick
@given(st.integers(1, 3), st.sampled_from([1, 2, 5, 40]), widths, widths, st.booleans(), st.data())
def test_a_batch_of_products(target, batch, rows, inner, columns, transposed, data):
    left = data.draw(tensors((batch, rows, inner), broadcasts=False))
    right = torch.randn(batch, columns, inner + 1)[..., 1:].mT
    right = right if transposed else right.contiguous()
    check_operator("bmm.default", left, right, tolerance=3 * ROUNDING * inner)


@quick
@given(shapes, st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]), st.data())
def test_moving_is_exact(target, shape, dtype, data):
    pieces = [data.draw(tensors(shape, dtype, broadcasts=False)) for _ in range(3)]
    check_operator("cat.default", pieces, data.draw(st.integers(-1, 2)))
    table, tokens = pieces[0].flatten(0, 1).contiguous(), torch.randint(shape[0], (3, 2))
    check_operator("embedding.default", table, tokens)
    check_operator("one_hot.default", tokens.T, shape[0] + shape[2])


@pytest.mark.parametrize("index", [-1, 5, 2**62, -(2**63)])
def test_every_index_from_a_tensor_is_checked(target, index):
    tokens, options = torch.tensor([[0, index]]), {"padding_idx": -1}
    with pytest.raises(StepFailed, match="out of range"):
        like = [torch.ones(1, 2, 3)]
        run_natively(
            "aten.embedding.default", like, weight=torch.ones(5, 3), indices=tokens, **options
        )
    with pytest.raises(StepFailed, match="out of range"):
        run_natively(
            "aten.one_hot.default", [torch.ones(1, 2, 5).long()], self=tokens, num_classes=5
        )


@quick
@given(st.sampled_from([1, 5, 100]), widths, st.lists(widths, min_size=2, max_size=4))
@torch.no_grad()
def test_products_that_share_an_input(target, rows, inputs, outputs):
    layers = [dict(nn.Linear(inputs, size).named_parameters()) for size in outputs]
    layers[0] = attnfast.quantize(nn.Linear(inputs, outputs[0])).kernel_operands(torch.float32)
    layers[1]["activation"] = "sigmoid"
    parts = [torch.randn(rows, inputs)]
    merged = run_natively("linear", inputs=parts, layers=layers)
    for result, layer in zip(merged, layers, strict=True):
        assert torch.equal(result, run_natively("linear", inputs=parts, layers=[layer])[0])
        torch.testing.assert_close(result, definitions.linear(parts, [layer])[0])


_CAPTURES = {}


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 3},
        {"beam": 3, "no_repeat_ngram": 2, "forbidden": [2], "min_length": 20, "max_length": 20},
        {"beam": 20, "min_length": 1, "max_length": [9, 7, 9], "no_repeat_ngram": 3},
    ],
    ids=["plain", "masked", "wide"],
)
def test_a_whole_search(target, captures_at_once, monkeypatch, options):
    monkeypatch.setattr(cache, "_of_code", _CAPTURES)  # all builds run one capture
    for captures in _CAPTURES.values():
        for capture in captures[True].kept:
            capture.derived.clear()
    spelling = Spelling(term="coverage, no bias", then="renormalised", total="bmm", cell="LSTMCell")
    decoder = TokenDecoder(spelling, width=80, words=300)
    check_search(decoder.step, decoder.first_state(3, 21), decoder.output, **options)
    is_remote = "program" in target.kernels_run
    assert is_remote == isinstance(backends.loaded["cpu"].module, Remote)
    assert native_steps(target) > (0 if is_remote else 1)
