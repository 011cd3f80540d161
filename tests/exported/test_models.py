"""What is loaded finds what `generate` does, at other sizes than the example's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import attnfast
from attnfast.exported import storage
from examples import caption_maps, pointer_tours, speech_with_lm
from tests.decoding import toy
from tests.exported.common import WIDTH, WORDS, Case, Model, assert_same, copied, slow_but
from tests.exported.decoders import DECODERS
from tests.exported.models import MODELS, InPlace, Recurrent, SharedWeights

QUICK = ("time first", "luong dot", "pointer", "listener", "nested", "twins", "positions")


@pytest.mark.parametrize("name", slow_but(("slanext", "pointer-generator", "espnet"), DECODERS))
def test_the_decoders_that_people_run(path, name):
    model = DECODERS[name]()
    case = Case(path, model.step, model.first_state(3, 7), model.output)
    case.check_sizes(model.first_state, **model.options)


@pytest.mark.parametrize("name", slow_but(QUICK, MODELS))
def test_models_with_encoders(path, name):
    model = MODELS[name]()
    case = Case.of(path, model, keys=model.fewest_keys + 6)
    case.check_sizes(model.inputs, model.fewest_keys)


@pytest.mark.parametrize("name", slow_but(["lstm"], ["lstm", "gru", "shared weights"]))
def test_int8_models(path, name):
    model = attnfast.quantize(MODELS[name]())
    Case.of(path, model).check_sizes(model.inputs)
    assert any(x.dtype == "int8" for x in storage.unpacked(path)[1].values())


EXAMPLES = {
    "captions": (caption_maps.Captioner, lambda batch, _: caption_maps.pictures(batch)[0]),
    "speech": (speech_with_lm.Recogniser, lambda *size: torch.randn(*size, speech_with_lm.SIZE)),
    "tours": (pointer_tours.Traveller, lambda batch, _: torch.rand(batch, pointer_tours.CITIES, 2)),
    "toy": (toy.Decoder, toy.sources),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_decoders(path, name):
    model, input_of = EXAMPLES[name][0](), EXAMPLES[name][1]
    output = getattr(model, "output", nn.Identity())
    case = Case(path, model.step, (input_of(2, 5),), output, model.first_state)
    case.check_sizes(lambda *size: (input_of(*size),))


def test_closures_constants_and_an_input_of_which_only_the_shape_is_read(path):
    model, shift, scale, count = Model(), torch.randn(WIDTH), 0.3, 5

    def encode(frames, lengths, ruler):
        return model.encode(frames * scale / len(ruler) + shift if count > 3 else frames, lengths)

    case = Case(path, model.step, (*model.inputs(3, 7), torch.zeros(4)), model.output, encode)
    case.check_sizes(lambda batch, keys: (*model.inputs(batch, keys), torch.zeros(batch + 1)))


def test_empty_and_scalar_tensors_and_a_dtype_that_is_only_carried(path):
    model = Model()

    def encode(frames, lengths, scale, words):
        return model.encode(frames * scale, lengths), frames[:, :0], words

    def step(tokens, state):
        hidden, new = model.step(tokens, state[0])
        return hidden, (new, *state[1:]), (*state[1:], hidden[..., :0])

    def inputs_of(batch, keys):
        words = torch.randint(9, (batch, keys), dtype=torch.int32)
        return *model.inputs(batch, keys), torch.tensor(0.5), words

    Case(path, step, inputs_of(3, 7), model.output, encode).check_sizes(inputs_of)


def test_a_model_that_bars_the_first_tokens(path):
    model, barred = Model(), torch.arange(WORDS) < 6

    def output(features):
        return model.output(features).masked_fill(barred, -torch.inf)

    case = Case(path, model.step, model.inputs(3, 7), output, model.encode)
    case.check_sizes(model.inputs, end=WORDS - 1)


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_an_example_of_one_sentence_in_another_mode(path, setting):
    with setting():
        model = Recurrent(kind=nn.GRU).train()
        case = Case.of(path, model, batch=1)
    case.check_sizes(model.inputs)


@pytest.mark.parametrize("kind", [InPlace, SharedWeights])
def test_an_export_is_a_snapshot_that_changes_nothing(path, kind):
    model = kind()
    example = model.inputs(3, 7)
    example[0].requires_grad_()
    before = copy.deepcopy(model.state_dict()), copied(example), torch.get_rng_state()
    case = Case(path, model.step, example, model.output, model.encode)
    after = model.state_dict(), example, torch.get_rng_state()
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert torch.is_grad_enabled() and all(x.grad is None for x in model.parameters())
    expected = case.as_written(example)
    for tensor in model.state_dict().values():
        tensor.zero_()
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(case.generate(example), expected)


@pytest.mark.slow
def test_the_rarer_operators_that_the_manual_lists(path):
    model = Model()

    def encode(frames, lengths):
        x, is_late = frames, torch.arange(frames.shape[1]) % 3 >= lengths[:, None] // 2
        is_odd = (x.isnan() | x.isinf() | ~x.isfinite()).any(-1) | (is_late & (x > 0).all(-1))
        parts = [functional.logsigmoid(x), functional.hardtanh(x), functional.leaky_relu(x)]
        parts += [x.abs().log1p(), x.minimum(-x), x.maximum(x.min(1, True)[0]), x.log_softmax(1)]
        parts += [torch.einsum("bkw,bjw,bjv->bkv", x, x, x).tanh(), x.amin(2, True).repeat(1, 1, 6)]
        parts += [(x.argmax(2, True) - x.argmin(2, True)).float().expand_as(x)]
        return model.encode(torch.stack(parts).mean(0) + is_odd[..., None], lengths)

    Case(path, model.step, model.inputs(3, 7), model.output, encode).check_sizes(model.inputs, 2)
