"""Real models of the host libraries, each with a training pass and its own searches."""

import dataclasses
import types
from collections.abc import Callable

import torch
from torch import nn

from tests.integrations.hosts import host


@dataclasses.dataclass
class Case:
    model: nn.Module
    layer: str
    # Both take the model or a copy, and return tensors. The first of `train` is the loss.
    train: Callable
    search: Callable


def ragged(batch, longest):
    return torch.linspace(longest, longest * 0.6, batch).round().long()


def speechbrain(kind, batch=3, frames=11, steps=5, width=24, values=10, hidden=12, scaling=1.5):
    decoders = host("speechbrain.decoders.seq2seq")
    vocabulary, embedding = 9, max(hidden // 8, 6)
    decoder = host("speechbrain.nnet.RNN").AttentionalRNNDecoder(
        "gru", kind, hidden, width, 1, values, embedding, scaling=scaling, channels=3, kernel_size=2
    )
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(vocabulary, embedding),
            "decoder": decoder,
            "output": host("speechbrain.nnet.linear").Linear(vocabulary, input_size=hidden),
        }
    )
    # A parameter, so that its gradient is computed, as an encoder would need, and compared.
    model.encoded = nn.Parameter(torch.randn(batch, frames, values))
    lengths = ragged(batch, frames) / frames
    tokens = torch.randint(vocabulary, (batch, steps))

    def train(model):
        states, weights = model.decoder(model.embed(tokens), model.encoded, lengths)
        logits = model.output(states)
        loss = nn.functional.cross_entropy(logits.mT, tokens, reduction="sum")
        return loss + weights.sum(1).square().sum(), logits, weights

    def search(model):
        parts = model.embed, model.decoder, model.output
        options = {"bos_index": 0, "eos_index": 1, "min_decode_ratio": 0.4, "max_decode_ratio": 0.8}
        greedy = decoders.S2SRNNGreedySearcher(*parts, **options)
        beam = decoders.S2SRNNBeamSearcher(*parts, beam_size=3, return_topk=True, **options)
        hypotheses, _, _, log_probs = greedy(model.encoded, lengths)
        best = torch.tensor([token for hypothesis in hypotheses for token in hypothesis])
        return best, log_probs, *beam(model.encoded, lengths)

    return Case(model, "decoder.attn", train, search)


SMALL_TACOTRON2 = {
    "n_mels": 8,
    "symbol_embedding_dim": 16,
    "encoder_embedding_dim": 16,
    "decoder_rnn_dim": 12,
    "attention_rnn_dim": 12,
    "attention_hidden_dim": 20,
    "attention_location_n_filter": 4,
    "attention_location_kernel_size": 5,
    "prenet_dim": 8,
    "postnet_embedding_dim": 8,
    "postnet_n_convolution": 2,
}


def tacotron2(batch=3, letters=11, steps=5, sizes=SMALL_TACOTRON2):
    model = host("torchaudio.models.tacotron2").Tacotron2(
        decoder_max_step=steps, decoder_early_stopping=False, **sizes
    )
    text, lengths = torch.randint(1, 100, (batch, letters)), ragged(batch, letters)
    mels = torch.randn(batch, model.n_mels, steps)

    def train(model):
        before, after, gates, weights = model(text, lengths, mels, ragged(batch, steps))
        loss = (before - mels).square().mean() + (after - mels).square().mean() + gates.mean()
        return loss, after, weights

    return Case(model, "decoder.attention_layer", train, lambda model: model.infer(text, lengths))


def joeynmt(batch=3, length=9, steps=6, hidden=16, words=12):
    search_module = host("joeynmt.search")
    specials = {"unk": "<unk>", "pad": "<pad>", "bos": "<s>", "eos": "</s>", "sep": None}
    symbols = types.SimpleNamespace(
        lang_tags=[],
        **{f"{name}_token": token for name, token in specials.items()},
        **{f"{name}_id": index for index, name in enumerate(specials)},
    )
    vocabulary = host("joeynmt.vocabulary").Vocabulary([f"w{i}" for i in range(words)], symbols)
    side = {"type": "recurrent", "hidden_size": hidden, "embeddings": {"embedding_dim": hidden}}
    config = {"encoder": side, "decoder": {**side, "attention": "bahdanau"}}
    model = host("joeynmt.model").build_model(config, vocabulary, vocabulary)
    model.loss_function = ("crossentropy", 0.0)
    lengths = ragged(batch, length)
    source = torch.randint(4, words + 4, (batch, length))
    source[torch.arange(length) >= lengths[:, None]] = symbols.pad_id
    target = torch.randint(4, words + 4, (batch, steps + 1))
    target[:, 0], target[:, -1] = symbols.bos_id, symbols.eos_id
    rows, device = torch.arange(batch), source.device
    data = host("joeynmt.batch").Batch(
        source, lengths, None, target, None, rows, device, symbols.pad_id, symbols.eos_id
    )

    def search(model):
        options = {"return_prob": "hyp", "min_output_length": steps - 1}
        greedy = search_module.search(model, data, steps, 1, 1.0, **options)
        beam = search_module.search(model, data, steps, 5, 1.0, **options)
        return [torch.as_tensor(part) for part in (*greedy, *beam) if part is not None]

    return Case(model, "decoder.attention", lambda model: model("loss", **vars(data))[:3], search)


def seed():
    # Without a GPU, `torch.manual_seed` would spend a millisecond on queueing its call for one.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(1)


def trained(case, model):
    """The results of a training pass, then the gradient of every parameter."""
    seed()
    model.train().zero_grad()
    results = case.train(model)
    results[0].backward()
    return [x.detach() for x in results] + [p.grad for p in model.parameters()]


def searched(case, model):
    seed()
    with torch.no_grad():
        return list(case.search(model.eval()))


def assert_same(actual, expected, tolerance=1e-5):
    """Each tensor is within tolerance of its own norm, or within rounding if that is nearly 0."""
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        finite = theirs.isfinite() if theirs.is_floating_point() else torch.zeros_like(theirs) > 0
        assert torch.equal(ours[~finite], theirs[~finite]), index
        ours, theirs = ours[finite].double(), theirs[finite].double()
        allowed = max(tolerance * theirs.norm(), 1e-6 * theirs.numel() ** 0.5)
        assert (ours - theirs).norm() <= allowed, (index, (ours - theirs).norm(), theirs.norm())
