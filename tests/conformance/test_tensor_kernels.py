"""The kernels for the rarer operators of a step, against torch on every CPU build."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.core.compiler_internals import named_arguments
from attnfast.runtime.refusal import StepFailed
from tests.conformance.test_programs import AWKWARD, ROUNDING, quick, shapes, tensors, widths
from tests.engine.operations import check_operator, run_natively
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS)
aten = torch.ops.aten
numbers = st.sampled_from([torch.float32, torch.int64, torch.bool])
dtypes = numbers | st.just(torch.bfloat16)


def all_floats():
    return torch.cat(
        [AWKWARD, torch.randn(999) * 30, torch.randn(999), (torch.randn(99) * 9).exp()]
    )


def check_factory(name, *args, tolerance=0.0, **kwargs):
    """Check an operator that reads no tensor. A Program needs an input, so it gets a spare one."""
    operator = functools.reduce(getattr, name.split("."), aten)
    expected, named = operator(*args, **kwargs), named_arguments(operator, args, kwargs)
    (actual,) = run_natively(str(operator), [expected], **named, spare=torch.ones(1))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@quick
@given(shapes, numbers, st.data())
def test_new_tensors(target, shape, dtype, data):
    x = data.draw(tensors(shape, dtype))
    for name, value in (("zeros", ()), ("ones", ()), ("full", (-3,))):
        check_factory(f"{name}.default", shape, *value, dtype=dtype)
        check_operator(f"{name}_like.default", x, *value)
        check_operator(f"new_{name}.default", x, shape[1:], *value)
    check_factory("full.default", (), -math.inf), check_factory("scalar_tensor.default", 0.1)


@quick
@given(st.integers(-9, 9), widths, st.sampled_from([1, 3, -2]))
def test_ranges(target, start, count, step):
    end = start + count * step
    check_factory("arange.default", count), check_factory("arange.start", 2**60, 2**60 + count)
    check_factory("arange.start_step", start, end, step)
    check_factory("arange.start_step", start, end, step, dtype=torch.float32)
    check_factory("arange.start_step", start / 7, end / 7, step / 7, tolerance=ROUNDING)


@quick
@given(shapes, numbers, st.lists(st.integers(-1, 3), min_size=4, max_size=4), st.data())
def test_padding(target, shape, dtype, pads, data):
    x = data.draw(tensors([size + 2 for size in shape], dtype, broadcasts=False))
    (
        check_operator("constant_pad_nd.default", x, pads, 5),
        check_operator("pad.default", x, pads[:2]),
    )


@quick
@given(shapes, st.sampled_from([torch.float32, torch.int64]), st.data())
def test_more_arithmetic(target, shape, dtype, data):
    x, y, z = (data.draw(tensors(shape, dtype)) for _ in range(3))
    for name in ("add", "sub", "rsub"):
        check_operator(
            f"{name}.Tensor", x, y, alpha=-3, tolerance=ROUNDING * (dtype != torch.int64)
        )
    for bounds in ((-1, 2), (None, 0.5), (1, None), (2, -1)):
        check_operator("clamp.default", x, *bounds)
    check_operator("clamp.Tensor", x, y, z), check_operator("hardtanh.default", x)
    check_operator("clamp_min.default", x, 1), check_operator("clamp_max.Tensor", x, y)
    for name in ("abs", "square", "isnan", "isinf", "isfinite"):
        check_operator(f"{name}.default", x)
    check_operator("pow.Tensor_Scalar", x, 2), check_operator("pow.Tensor_Scalar", x, 3)


def test_many_dimensions_in_another_order(target):
    check_operator("abs.default", torch.randn(2, 3, 2, 3, 2, 3).permute(5, 3, 1, 4, 2, 0))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(f"{x}.default", ()) for x in ("abs", "sqrt", "rsqrt", "log1p", "silu", "log_sigmoid")],
        *[(f"{x}.default", ()) for x in ("isnan", "isinf", "isfinite", "softplus")],
        *[("pow.Tensor_Scalar", (x,)) for x in (0, 1, 2, 3, 4, 0.5, -0.5, -1, 1.7)],
        ("softplus.default", (2, 5)),
        ("leaky_relu.default", (0.2,)),
        ("clamp.default", (-1, 88)),
        ("clamp.default", (math.nan, 1)),
    ],
    ids=str,
)
def test_a_function_is_right_over_all_floats(target, name, arguments):
    actual, expected = check_operator(name, all_floats(), *arguments, tolerance=ROUNDING)
    # Also the tiny ones, of which a step may take the log.
    torch.testing.assert_close(actual, expected, rtol=ROUNDING, atol=1e-37, equal_nan=True)


def test_powers_of_a_tensor(target):
    check_operator("pow.Tensor_Tensor", AWKWARD[:, None], AWKWARD, tolerance=ROUNDING)
    check_operator("pow.Scalar", 10000, torch.rand(33), tolerance=ROUNDING)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(target, approximate):
    """In float32, torch's own result for a huge input depends on the library that it calls."""
    x = all_floats()
    (actual,) = run_natively("aten.gelu.default", self=x, approximate=approximate)
    expected = aten.gelu(x.double(), approximate=approximate).float()
    torch.testing.assert_close(actual, expected, rtol=ROUNDING, atol=ROUNDING, equal_nan=True)


@quick
@given(shapes, numbers, st.sets(st.integers(0, 2)), st.booleans(), st.data())
def test_reductions_over_any_dimensions(target, shape, dtype, dims, keep, data):
    x, dims = data.draw(tensors(shape, dtype)), list(dims)
    terms = math.prod([shape[dim] for dim in dims or range(3)]) * (dtype == torch.float32)
    check_operator("sum.dim_IntList", x, dims, keep, tolerance=ROUNDING * terms)
    check_operator("mean.dim", x, dims, keep, dtype=torch.float32, tolerance=ROUNDING)
    check_operator("logsumexp.default", x, dims or [-1], keep, tolerance=ROUNDING)
    check_operator("amax.default", x, dims, keep), check_operator("amin.default", x, dims, keep)
    check_operator("max.default", x), check_operator("sum.default", x > 0)
    check_operator("all.default", x > -5), check_operator("all.dim", x > -2, -1)


def test_a_long_sum_down_columns_keeps_its_digits(target):
    x = torch.full((100_000, 9), 0.1)
    (actual,) = run_natively("aten.mean.dim", self=x, dim=[0])
    torch.testing.assert_close(actual, x[0], rtol=2e-5, atol=0)


def check_extremes(x, dim, keep):
    for name in ("max", "min"):
        expected = getattr(aten, name).dim(x, dim, keep)
        actual = run_natively(f"aten.{name}.dim", self=x, dim=dim, keepdim=keep)
        torch.testing.assert_close(actual, list(expected), rtol=0, atol=0, equal_nan=True)
        if x.dtype != torch.bool:
            check_operator(f"arg{name}.default", x, dim, keep)
            check_operator(f"arg{name}.default", x, None, keep)


@quick
@given(shapes, numbers, st.integers(-3, 2), st.booleans(), st.data())
def test_extremes_and_running_sums(target, shape, dtype, dim, keep, data):
    x = data.draw(tensors(shape, dtype))
    check_extremes(x, dim, keep), check_operator("cumsum.default", x, dim)


def test_reductions_of_infinities_nan_and_huge_integers(target):
    rows = torch.stack(torch.meshgrid(AWKWARD, AWKWARD, indexing="ij"), -1).repeat(1, 1, 9)
    check_operator("logsumexp.default", rows, [-1], tolerance=ROUNDING)
    check_extremes(rows, -1, False), check_operator("cumsum.default", rows, -1)
    columns = rows.flatten(0, 1).T.contiguous()
    check_operator("logsumexp.default", columns, [0], tolerance=ROUNDING)
    check_extremes(columns, 0, False), check_operator("cumsum.default", columns, 0)
    huge = torch.tensor([[2**63 - 2, 2**63 - 1, 5], [-(2**63) + 1, -(2**63), 0]])
    check_extremes(huge, 1, False), check_operator("sum.dim_IntList", huge, [1])


@quick
@given(shapes, st.booleans(), st.booleans(), st.data())
def test_normalisations(target, shape, has_weight, has_bias, data):
    def affine(shape):
        return [torch.randn(shape) if has else None for has in (has_weight, has_bias)]

    x, tolerance = data.draw(tensors(shape, broadcasts=False)), 10 * ROUNDING
    for own, last in ((x, shape[2:]), (x.contiguous(), shape[1:])):
        check_operator("layer_norm.default", own, last, *affine(last), 0.1, tolerance=tolerance)
    for own in (x, x[:, 0], x.mT[..., None]):
        channels = own.shape[1]
        given = *affine(channels), torch.randn(channels), torch.rand(channels)
        check_operator(
            "batch_norm.default", own, *given, False, 0.1, 0.1, False, tolerance=tolerance
        )


def test_layer_norm_of_awkward_rows(target):
    x = torch.randn(4, 21)
    x[0, 3], x[1, 20], x[2] = math.inf, math.nan, 2.0
    check_operator("layer_norm.default", x, [21], tolerance=ROUNDING)


@quick
@given(shapes, dtypes, st.integers(-3, 2), widths, st.data())
def test_gathering_and_scattering_are_exact(target, shape, dtype, dim, count, data):
    x = data.draw(tensors(shape, dtype, broadcasts=False))
    own = [data.draw(st.integers(1, size)) for size in shape]
    own[dim] = count
    indices = data.draw(tensors(own, torch.int64)).abs_().remainder_(shape[dim]).expand(own)
    check_operator("gather.default", x, dim, indices)
    check_operator("index_select.default", x, dim, torch.randint(shape[dim], (count, 2))[:, 0])
    source = data.draw(tensors([size + 1 for size in own], dtype, broadcasts=False))
    check_operator("scatter.src", x, dim, indices, source)
    if dtype != torch.bfloat16:
        check_operator("scatter.value", x, dim, indices, 3)
        check_operator("scatter.value_reduce", x, dim, indices, 1, reduce="add")
        check_operator("scatter_add.default", x, dim, indices, source)


@pytest.mark.parametrize("index", [-1, 5, 2**62, -(2**63)])
def test_every_index_from_a_tensor_is_checked(target, index):
    x, indices = torch.ones(5, 5), torch.tensor([[0, index]])
    for operator, like, arguments in [
        (aten.gather.default, x[:1, :2], (1, indices)),
        (aten.index_select.default, x[:2], (0, indices[0])),
        (aten.scatter.value, x, (1, indices, 1)),
        (aten.scatter_add.default, x, (0, indices, x)),
    ]:
        with pytest.raises(StepFailed, match="out of range"):
            run_natively(str(operator), [like], **named_arguments(operator, (x, *arguments), {}))


@quick
@given(widths, widths, st.sampled_from([0, 1, -0.5]), st.sampled_from([1, 0.3]))
def test_products_with_a_sum(target, inner, columns, beta, alpha):
    x, left, right = torch.randn(columns), torch.randn(2, 3, inner), torch.randn(2, inner, columns)
    x[0] = math.nan
    options = {"beta": beta, "alpha": alpha, "tolerance": 3 * ROUNDING * inner}
    check_operator("baddbmm.default", x, left, right, **options)
    check_operator("addmm.default", x, left[0], right[0], **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40)
@given(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 3, 20]), st.booleans(), st.data())
def test_convolutions(target, axes, groups, channels, has_bias, data):
    def for_each_axis(*choices):
        return [data.draw(st.sampled_from(choices)) for _ in range(axes)]

    filters, strides = for_each_axis(1, 1, 2, 3, 11), for_each_axis(1, 1, 2, 3)
    dilations, paddings = for_each_axis(1, 1, 2), for_each_axis(0, 0, 1, 6)
    triples = zip(
        filters,
        dilations,
        [*for_each_axis(1, 2, 7, 40)[1:], data.draw(st.sampled_from([1, 2, 7, 40, 70]))],
        strict=True,
    )
    sizes = [(size - 1) * dilation + more for size, dilation, more in triples]
    batch, outputs = data.draw(st.integers(1, 3)), groups * data.draw(st.sampled_from([1, 5, 12]))
    x = data.draw(tensors((batch, groups * channels, *sizes), broadcasts=False))
    x = x.contiguous() if data.draw(st.booleans()) else x
    taps = channels * math.prod(filters)
    layer = (
        torch.randn(outputs, channels, *filters) / taps,
        torch.randn(outputs) if has_bias else None,
    )
    check = functools.partial(check_operator, tolerance=10 * ROUNDING)
    check(f"conv{axes}d.default", x, *layer, strides, paddings, dilations, groups)
    check(f"conv{axes}d.padding", x[0], *layer, [1], "same", dilations, groups)
    check(f"conv{axes}d.padding", x, *layer, strides, "valid", dilations, groups)
    check("convolution.default", x, *layer, strides, paddings, dilations, False, [0], groups)


@quick
@given(st.integers(1, 3), widths, st.sampled_from([1, 7]), st.sampled_from([1, 5]), st.data())
def test_convolutions_of_single_pixels(target, batch, channels, outputs, side, data):
    x = data.draw(tensors((batch, channels, side, side), broadcasts=False))
    layer = torch.randn(outputs, channels, 1, 1) / channels, torch.randn(outputs)
    for own in (x, x.contiguous(), x.contiguous(memory_format=torch.channels_last)):
        check_operator("conv2d.default", own, *layer, tolerance=10 * ROUNDING)


@quick
@given(st.sampled_from([1, 49, 130]), st.sampled_from([9, 201]), st.integers(1, 3))
def test_wide_filters_along_a_row(target, keys, taps, dilation):
    x, weight = torch.randn(2, 2, 3, keys), torch.randn(5, 2, 2, taps) / taps
    geometry = [1], [1, dilation * (taps // 2)], [dilation]
    check_operator("conv2d.default", x, weight, None, *geometry, tolerance=10 * ROUNDING)


def test_a_convolution_with_many_filters_and_a_nan(target):
    x = torch.randn(2, 3, 5, 9)
    x[1, 2, 3, 4] = math.nan
    for size in (1, 3):
        weight = torch.randn(1030, 3, size, size)
        check_operator("conv2d.default", x, weight, None, [1], [size // 2], tolerance=10 * ROUNDING)
