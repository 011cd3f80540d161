from dataclasses import replace

import pytest
import torch

import attnfast
from attnfast.core import kernels
from attnfast.core.deferred import matrices
from attnfast.rnnsearch import PRESETS, InputError, ModelConfig, RNNsearch, TrainingConfig
from attnfast.rnnsearch.config import ATTENTIONS, END, START
from attnfast.rnnsearch.model import pad, without_underflow
from attnfast.rnnsearch.trainer import CrossEntropies

SOURCES = [[5, 6, 7, 8, 9, END], [4, END], [9, 9, 4, END]]
TARGETS = [[4, 5, END], [6, 7, 8, 4, 5, END], [END]]
CPU = torch.device("cpu")


def make_model(attention="additive", **changes):
    torch.manual_seed(0)
    config = ModelConfig(10, 9, embedding=6, hidden=5, maxout=4, attention=attention, dropout=0)
    return RNNsearch(replace(config, **changes))


def score(name, layer, query, annotations):
    if name in ("additive", "concat"):
        layer = layer.concat if name == "concat" else layer
        return (layer.query_proj(query) + layer.key_proj(annotations)).tanh() @ layer.weight
    if name == "location":
        return layer.location(query)[: len(annotations)]
    keys = layer.key_proj(annotations) if "general" in name else sum(annotations.chunk(2, 1))
    return keys @ query / (len(query) ** 0.5 if "scaled" in name else 1)


def equations_of_the_paper(model, source, target):
    """One sentence, one word at a time, with neither packing, batching nor attnfast's kernels."""
    config = model.config
    scale, size = config.embedding**0.5, config.hidden
    annotations, _ = model.encoder(model.source_embedding.weight[source] * scale)
    hidden = list(model.first_state(annotations[0, size:]).tanh().view(config.layers, size))
    cells, fed = [torch.zeros(size)] * config.layers, torch.zeros(config.maxout)

    def update(inputs):
        for depth, cell in enumerate([model.decoder, *model.upper_decoders]):
            if config.cell == "lstm":
                hidden[depth], cells[depth] = cell(inputs, (hidden[depth], cells[depth]))
            else:
                hidden[depth] = cell(inputs, hidden[depth])
            inputs = hidden[depth]

    def attend():
        if config.attention == "none":
            return torch.cat([annotations[-1, :size], annotations[0, size:]])
        scores = score(config.attention, model.attention, hidden[-1], annotations)
        return scores.softmax(0) @ annotations

    logits = []
    for previous in [START, *target[:-1]]:
        word = model.target_embedding.weight[previous] * scale
        if config.attention in ("additive", "none"):
            context = attend()
            update(torch.cat([word, context]))
            units = model.maxout(torch.cat([hidden[-1], context, word])).view(2, -1).amax(0)
        else:
            update(torch.cat([word, fed]))
            units = fed = model.attentional(torch.cat([attend(), hidden[-1]])).tanh()
        logits.append(model.output(units))
    return torch.stack(logits)


@pytest.mark.parametrize(("cell", "layers"), [("gru", 1), ("gru", 3), ("lstm", 1), ("lstm", 2)])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_a_padded_batch_follows_the_paper_in_logits_and_gradients(attention, cell, layers):
    model = make_model(attention, cell=cell, layers=layers)
    with attnfast.use_backend("cpu"):
        actual = model(pad(SOURCES, CPU), pad(TARGETS, CPU))
    pairs = zip(SOURCES, TARGETS, strict=True)
    expected = torch.cat([equations_of_the_paper(model, *pair) for pair in pairs])
    torch.testing.assert_close(actual, expected)
    direction, parameters = torch.randn_like(actual), list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual, parameters, direction),
        torch.autograd.grad(expected, parameters, direction),
    )


def test_dropout_lies_between_the_layers():
    model, seen = make_model(layers=2, hidden=50, dropout=0.5), []
    model.decoder.register_forward_hook(lambda _, inputs, output: seen.append(output))
    model.upper_decoders[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(pad(SOURCES, CPU), pad(TARGETS, CPU))
    assert set((seen[1] / seen[0]).flatten().tolist()) == {0, 2}
    assert model.encoder.dropout == 0.5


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
        (ModelConfig, "attention", "hard"),
        (ModelConfig, "cell", "rnn"),
        (ModelConfig, "layers", 0),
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


@pytest.mark.parametrize("options", [{}, {"attention": "concat", "cell": "lstm", "layers": 2}])
def test_training_defers_the_weight_gradients_of_the_loop(any_size_pays, monkeypatch, options):
    model, saved = RNNsearch(ModelConfig(9, 9, 8, 8, 8, **options)).eval(), []
    source, target = torch.randint(4, 9, (2, 3, 5))

    def gradients():
        return torch.autograd.grad(model(source, target).sin().sum(), list(model.parameters()))

    add_up = matrices.PassBuffer.add_up
    monkeypatch.setattr(
        matrices.PassBuffer, "add_up", lambda x, *y: saved.append(len(x.pairs)) or add_up(x, *y)
    )
    actual = gradients()
    assert saved.count(5) >= 3 and set(saved) == {1, 5}  # the layers before the loop run once
    with attnfast.use_backend("reference"):
        expected = gradients()
    torch.testing.assert_close(actual, expected)
    monkeypatch.setattr(kernels, "are_usable", lambda: False)  # as on a GPU
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize(("dtype", "casts"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_cudnn_gets_float16_only_where_a_loss_scaler_is_on(dtype, casts):
    with torch.autocast("cuda", enabled=False):  # it restores the settings
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        with without_underflow("cuda"):
            assert torch.is_autocast_enabled("cuda") == casts


def test_the_losses_are_torchs_in_value_and_gradient():
    logits, tokens = torch.randn(7, 11, dtype=torch.float64).requires_grad_(), torch.arange(7)
    loss = torch.lerp(*CrossEntropies.apply(logits, tokens), 0.1)
    expected = torch.nn.functional.cross_entropy(
        logits, tokens, reduction="sum", label_smoothing=0.1
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, logits) for x in (loss, expected)))
