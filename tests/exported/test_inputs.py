"""The inputs that a loaded decoder takes, and its errors for the others."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from attnfast.exported import nesting
from tests.exported.common import SEARCH, WIDTH, as_arrays
from tests.exported.models import Batch

FRAMES, LENGTHS = np.ones((2, 5, WIDTH), np.float32), np.array([5, 3])


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def misaligned(x):
    return np.frombuffer(b"0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "read-only": read_only,
    "misaligned": misaligned,
    "by columns": np.asfortranarray,
    "backwards": lambda x: x[::-1].copy()[::-1],
    "with gaps": lambda x: x.repeat(2, -1)[..., ::2],
    "tensor": torch.from_numpy,
    "tensor with gaps": lambda x: torch.from_numpy(x.repeat(2, -1))[..., ::2],
    "parameter": lambda x: torch.nn.Parameter(torch.from_numpy(x), x.dtype == np.float32),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_serves_and_stays_as_it_is(case, model, layout):
    inputs, options = model.inputs(4, 5), SEARCH | {"max_length": [1, 5, 2, 4]}
    given = [LAYOUTS[layout](x.copy()) for x in as_arrays(inputs)]
    assert case.loaded.generate(given, **options) == case.generate(inputs, **options)
    assert [x.tolist() for x in given] == [x.tolist() for x in inputs]


def test_no_sentences_give_no_hypotheses(case):
    assert case.generate((FRAMES[:0], LENGTHS[:0])) == []


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        (FRAMES, TypeError, "inputs must be a tuple of 2, like the example, got ndarray"),
        ((FRAMES,), TypeError, "inputs must be a tuple of 2, like the example, got a tuple of 1"),
        ((FRAMES, [5, 3]), TypeError, "inputs[1] must be an array or a tensor, got list"),
        ((FRAMES.astype(float), LENGTHS), TypeError, "the example's dtype, float32, got float64"),
        ((FRAMES.astype(">f4"), LENGTHS), TypeError, "the example's dtype, float32, got >f4"),
        ((FRAMES, torch.ones(2).bfloat16()), TypeError, "dtype, int64, got bfloat16"),
        ((FRAMES[0], LENGTHS), ValueError, "inputs[0] must have 3 dimensions, as in the example"),
        ((FRAMES, np.int64(5)), ValueError, "inputs[1] must have 1 dimensions"),
        ((FRAMES[..., :4], LENGTHS), ValueError, "inputs[0].shape[2] must be 6, as in the example"),
        ((FRAMES, LENGTHS[:1]), ValueError, "[1].shape[0] must be 2, which is inputs[0].shape[0]"),
        ((FRAMES[:, :0], LENGTHS), ValueError, "inputs[0] must have no size of 0"),
        ((FRAMES, LENGTHS + 1), IndexError, "inputs[1] must hold integers from 0 to 5, got 6"),
        ((FRAMES, LENGTHS - 4), IndexError, "inputs[1] must hold integers from 0 to 5, got -1"),
        ((FRAMES * np.nan, LENGTHS), ValueError, "the logits of sentence 0 hold NaN"),
    ],
)
def test_a_wrong_input_is_named(case, inputs, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as raised:
        case.loaded.generate(inputs, **SEARCH)
    assert "damaged" not in str(raised.value)


def arrays_in(nest):
    example = Batch(FRAMES, LENGTHS), {"scale": float("nan"), 3: [FRAMES]}
    description = nesting.described(example, "example", lambda x: isinstance(x, np.ndarray))
    return [name for name, _ in nesting.arrays_in(nest, description, "inputs")]


def test_a_dict_stands_for_a_dataclass_and_its_keys_come_in_any_order():
    batch, extras = Batch(FRAMES, LENGTHS), {3: (FRAMES,), "scale": float("nan")}
    assert arrays_in([batch, extras]) == [
        "inputs[0].frames",
        "inputs[0].lengths",
        "inputs[1][3][0]",
    ]
    assert arrays_in([dataclasses.asdict(batch), extras])[0] == "inputs[0]['frames']"


@pytest.mark.parametrize(
    ("extras", "kind", "message"),
    [
        ({3: [0], "scale": 1.0}, ValueError, "['scale'] must be nan, as in the example, got 1.0"),
        ({3: [0]}, TypeError, "the example's keys, ['scale', 3], got the keys [3]"),
        (None, TypeError, "inputs[1] must be a dict with the example's keys"),
    ],
)
def test_another_nest_is_named(extras, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        arrays_in([Batch(FRAMES, LENGTHS), extras])
