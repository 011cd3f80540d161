"""What `export` refuses, and how it says so."""

import copy
import re

import pytest
import torch

import attnfast
from tests.exported.common import WIDTH, Model
from tests.exported.models import Batch, Image

MODEL = Model()
FRAMES, LENGTHS = torch.ones(2, 5, WIDTH), torch.tensor([5, 3])


def refusal_of(path, kind=ValueError, model=MODEL, **changed):
    """The message of an export that fails, which must leave the folder as it was."""
    path.write_bytes(b"an earlier export")
    arguments = {"step": model.step, "example": model.inputs(2, 5), "output": model.output}
    with pytest.raises(kind) as raised:
        attnfast.export(**{"path": path, "encode": model.encode} | arguments | changed)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"an earlier export"]
    return str(raised.value)


def with_an_attribute():
    batch = Batch(FRAMES, LENGTHS)
    batch.mask = LENGTHS > 3
    return batch


@pytest.mark.parametrize(
    ("changed", "kind", "message"),
    [
        ({"step": None}, TypeError, "step must be callable, got NoneType"),
        ({"encode": 3}, TypeError, "encode must be callable, got int"),
        ({"example": [FRAMES, LENGTHS]}, TypeError, "a tuple of encode's arguments, got list"),
        ({"example": (FRAMES.numpy(), LENGTHS)}, TypeError, "example[0] must be a tensor, a"),
        ({"example": (FRAMES.double(), LENGTHS)}, TypeError, "torch.float32, got torch.float64"),
        ({"example": (FRAMES[:0], LENGTHS)}, ValueError, "not empty, got shape (0, 5, 6) on cpu"),
        ({"example": (FRAMES, LENGTHS + 1)}, ValueError, "key_lengths must lie between 0 and"),
        ({"example": (with_an_attribute(),)}, TypeError, "in fields and items, got an attribute"),
        ({"example": MODEL.encode(FRAMES, LENGTHS), "encode": None}, TypeError, "give encode"),
        ({"example": (FRAMES, 3), "encode": None}, TypeError, "state[1] must be a tensor"),
    ],
)
def test_a_wrong_argument_is_named(path, changed, kind, message):
    assert message in refusal_of(path, kind, **changed)


def test_each_operator_without_a_kernel_is_named_with_its_line(path):
    def encode(frames, lengths):
        return MODEL.encode(frames.sort(1).values, lengths)

    def output(features):
        return MODEL.output(features.digamma())

    message = refusal_of(path, encode=encode, output=output)
    for name, function in (("sort", encode), ("digamma", output)):
        assert f"{name}, at {__file__}:{function.__code__.co_firstlineno + 1}" in message


def test_dropout_in_training_mode_is_the_only_operator_named(path):
    model = Model().train()
    model.attention.dropout = 0.5
    pattern = r".* serves dropout \(.* eval mode\?\), at \S+common.py:\d+"
    assert re.fullmatch(pattern, refusal_of(path, model=model))


def test_a_model_in_training_mode_keeps_its_statistics(path):
    model = Image().train()
    before = copy.deepcopy(model.state_dict())
    assert re.search(r"eval mode\?\), at \S+models.py:\d+", refusal_of(path, model=model))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_an_encoder_that_edits_its_argument_leaves_the_example_as_it_is(path):
    def encode(frames, lengths):
        return MODEL.encode(frames.mul_(2), lengths)

    assert "edits a tensor" in refusal_of(path, encode=encode, example=(FRAMES, LENGTHS))
    assert (FRAMES == 1).all()


@pytest.mark.parametrize("shift", [0, 3])  # 3 shows only in a larger batch than the example
def test_a_memory_that_depends_on_a_sentences_place(path, shift):
    def encode(frames, _):
        lengths = (torch.arange(len(frames)) - shift).clamp(0, 1)
        return MODEL.encode(frames, lengths)

    assert "numbers its sentences" in refusal_of(path, encode=encode)


def grows(tokens, state):
    return state[..., :WIDTH], torch.cat([state, state], -1)


def reads_a_value(tokens, state):
    return state if tokens.any() else -state, state


def returns_no_state(tokens, state):
    return state


def has_another_width(tokens, state):
    return state[..., 1:], state


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (grows, "its state changes in shape or in dtype"),
        (reads_a_value, r"reads a tensor's values into Python.* at \S+test_refusals.py:\d+"),
    ],
)
def test_a_step_that_cannot_be_compiled_gets_the_reason(path, step, reason):
    assert re.search(reason, refusal_of(path, step=step, example=FRAMES[:, 0], encode=None))


@pytest.mark.parametrize("step", [returns_no_state, has_another_width])
def test_a_step_that_cannot_run_raises_what_it_does_in_generate(path, step):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
        attnfast.generate(step, FRAMES[:, 0], MODEL.output, start=1, end=0, max_length=2)
    message = refusal_of(path, raised.type, step=step, example=FRAMES[:, 0], encode=None)
    assert message[:20] == str(raised.value)[:20]


def test_a_path_is_checked_before_any_code_runs(tmp_path):
    with pytest.raises(IsADirectoryError):
        attnfast.export(tmp_path, MODEL.step, (), MODEL.output, encode=pytest.fail)
    with pytest.raises(TypeError, match="path must be a string or a path, got int"):
        attnfast.export(1, MODEL.step, (), MODEL.output, encode=pytest.fail)
