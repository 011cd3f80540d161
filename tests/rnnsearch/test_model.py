import contextlib

import pytest
import torch

import attnfast
from attnfast.rnnsearch import PRESETS, InputError, ModelConfig, RNNsearch, TrainingConfig
from attnfast.rnnsearch.config import END, START
from attnfast.rnnsearch.model import pad

SOURCES = [[5, 6, 7, 8, 9, END], [4, END], [9, 9, 4, END]]
TARGETS = [[4, 5, END], [6, 7, 8, 4, 5, END], [END]]
CPU = torch.device("cpu")


def make_model(attention="additive"):
    torch.manual_seed(0)
    config = ModelConfig(10, 9, embedding=6, hidden=5, maxout=4, attention=attention, dropout=0)
    return RNNsearch(config)


def equations_of_the_paper(model, source, target):
    """One sentence, one word at a time, with neither packing, batching nor attnfast's kernels."""
    scale, hidden = model.config.embedding**0.5, model.config.hidden
    annotations, _ = model.encoder(model.source_embedding.weight[source] * scale)
    state = model.first_state(annotations[0, hidden:]).tanh()
    logits = []
    for previous in [START, *target[:-1]]:
        if layer := model.attention:
            energies = (layer.query_proj(state) + layer.key_proj(annotations)).tanh() @ layer.weight
            context = energies.softmax(0) @ annotations
        else:
            context = torch.cat([annotations[-1, :hidden], annotations[0, hidden:]])
        word = model.target_embedding.weight[previous] * scale
        state = model.decoder(torch.cat([word, context]), state)
        units = model.maxout(torch.cat([state, context, word])).view(2, -1).amax(0)
        logits.append(model.output(units))
    return torch.stack(logits)


@pytest.mark.parametrize(
    ("attention", "backend"), [("additive", "cpu"), ("additive", "reference"), ("none", None)]
)
def test_a_padded_batch_follows_the_paper_in_logits_and_gradients(attention, backend):
    model = make_model(attention)
    with attnfast.use_backend(backend) if backend else contextlib.nullcontext():
        actual = model(pad(SOURCES, CPU), pad(TARGETS, CPU))
    pairs = zip(SOURCES, TARGETS, strict=True)
    expected = torch.cat([equations_of_the_paper(model, *pair) for pair in pairs])
    torch.testing.assert_close(actual, expected)
    direction, parameters = torch.randn_like(actual), list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual, parameters, direction),
        torch.autograd.grad(expected, parameters, direction),
    )


def test_without_teacher_forcing_the_decoder_reads_its_own_guesses():
    model, source = make_model(), pad(SOURCES[:1], CPU)
    free = model(source, torch.full((1, 6), 4), teacher_forcing=0.0)
    torch.testing.assert_close(free, equations_of_the_paper(model, SOURCES[0], free.argmax(-1)))
    assert not torch.allclose(free, model(source, torch.full((1, 6), 4)))


def test_the_paper_preset_has_the_papers_sizes():
    with torch.device("meta"):
        model = RNNsearch(PRESETS["paper"])
    assert model.source_embedding.weight.shape == (30_000, 620)
    assert model.attention.key_proj.weight.shape == (1000, 2000)
    assert model.output.weight.shape == (30_000, 500)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (ModelConfig, "hidden", 0),
        (ModelConfig, "embedding", 2.5),
        (ModelConfig, "source_vocabulary", 4),
        (ModelConfig, "attention", "luong"),
        (ModelConfig, "dropout", 1.0),
        (TrainingConfig, "epochs", -1),
        (TrainingConfig, "learning_rate", float("nan")),
        (TrainingConfig, "teacher_forcing", 1.5),
        (TrainingConfig, "precision", "int8"),
        (TrainingConfig, "seed", 2**64),
    ],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, got {value!r}"):
        kind(**{name: value})
