"""The decoders that are timed inside `attnfast.fused`. None of them knows of attnfast."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytest
import torch

from tests.integrations import batched_decoders, decoders, models
from tests.integrations.hosts import host


class Workload(NamedTuple):
    model: torch.nn.Module
    run: Callable  # of the model or a copy; it gives tensors, the first of them a loss in training
    project_once: Callable | None = None  # edits a copy, if the model projects at every step
    # If there are any, a round has a call of each size, and `run` also takes the size and a seed.
    sizes: Sequence[tuple[int, int]] = ()


class LeanTutorial(decoders.Tutorial):
    """The tutorial with its embedding, output layer and loss outside the loop, as in the manual."""

    def forward_step(self, embedded, hidden, encoded):
        scores = self.score(torch.tanh(self.of_state(hidden[0, :, None]) + self.of_keys(encoded)))
        return self.gru(torch.cat([embedded, scores.mT.softmax(-1) @ encoded], 2), hidden)[1]

    def forward(self):
        hidden, states = self.encoded[None, :, -1].contiguous(), []
        words = torch.cat([self.target[:, :1], self.target[:, :-1]], 1)
        for embedded in self.embed(words).split(1, 1):
            states.append(hidden := self.forward_step(embedded, hidden, self.encoded))
        logits = self.output(torch.cat(states).transpose(0, 1))
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), self.target.flatten()
        ), logits


def _project_once(model):
    model.project_once = True


def written(kind, method="forward", repeats_its_projection=True):
    edit = _project_once if repeats_its_projection else None
    return Workload(kind(), lambda x: getattr(x, method)(), edit)


def on_new_batches(kind, *sizes, project_once=None):
    """A decoder that gets new inputs at every call. A size is the rows and the keys' length."""
    noise = torch.randn(1 << 23)

    def run(model, size, seed):
        encoded, *others = model.batch(batched_decoders.Source(noise, repr((size, seed))), *size)
        if model.training:  # so its gradient is computed, as an encoder would need, and compared
            model.encoded = encoded = torch.nn.Parameter(encoded)
        return model(encoded, *others)

    return Workload(kind(), run, project_once, sizes)


def called(kind, **options):
    return written(kind, "__call__", **options)


def slanext(batch):
    modeling = pytest.importorskip("transformers.models.slanext.modeling_slanext")
    head = modeling.SLANeXtSLAHead(modeling.SLANeXtConfig(max_text_length=49))
    head.structure_generator.fc2.bias.data[-1] = -10  # so that it never ends early
    encoded = torch.randn(batch, 256, 512)

    def edit(head):
        layer = head.structure_attention_cell.input_to_hidden
        layer.forward = functools.lru_cache(1)(layer.forward)
        head.register_forward_pre_hook(lambda *_: layer.forward.cache_clear())

    return Workload(head, lambda x: [x(encoded).last_hidden_state], edit)


def tacotron2(batch, training):
    decoder = (
        host("torchaudio.models.tacotron2")
        .Tacotron2(decoder_max_step=30, decoder_early_stopping=False)
        .decoder
    )
    decoder.encoded = torch.nn.Parameter(torch.randn(batch, 150, 512))
    frames, lengths = torch.randn(batch, 80, 30), models.ragged(batch, 150)

    def train(decoder):
        predicted, gates, weights = decoder(decoder.encoded, frames, lengths)
        return (predicted - frames).square().mean() + gates.mean(), weights

    def infer(decoder):
        with warnings.catch_warnings(action="ignore"):  # that it ran to the last frame
            return decoder.infer(decoder.encoded, lengths)

    return Workload(decoder, train if training else infer)


def of_library(make, task, **sizes):
    case = make(**sizes)
    return Workload(case.model, getattr(case, task))


def speechbrain_beams():
    model = speechbrain(batch=1, hidden=1024).model
    searcher = host("speechbrain.decoders.seq2seq").S2SRNNBeamSearcher
    options = {"bos_index": 0, "eos_index": 1, "beam_size": 8, "return_topk": True}
    options |= {"min_decode_ratio": 0.09, "max_decode_ratio": 0.1}

    def search(model):
        parts = model.embed, model.decoder, model.output
        return searcher(*parts, **options)(model.encoded, model.encoded.new_ones(1))

    return Workload(model, search)


speechbrain = functools.partial(models.speechbrain, "content", frames=300, width=1024, values=512)
recogniser = functools.partial(
    on_new_batches, batched_decoders.Recogniser, (4, 40), (2, 25), (3, 32)
)
speller = functools.partial(on_new_batches, batched_decoders.Speller, (8, 200), (5, 280), (12, 150))
formulas = functools.partial(
    on_new_batches, batched_decoders.FormulaReader, (8, 32), (4, 50), (6, 21)
)
windows = functools.partial(
    on_new_batches, batched_decoders.WindowedReader, (2, 110), (4, 70), (3, 90), (5, 60)
)
JOEYNMT = {"batch": 8, "length": 50, "steps": 15, "hidden": 512, "words": 4000}
WORKLOADS = {
    "SLANeXt head, batch 1, inference": lambda: slanext(1),
    "SLANeXt head, batch 8, inference": lambda: slanext(8),
    "captioning, batch 32, training": lambda: called(decoders.Captioner),
    "captioning, beam 5, inference": lambda: written(decoders.Captioner, "search"),
    "OCR, batch 192, training": lambda: called(decoders.TextReader),
    "OCR, no step method, training": lambda: called(decoders.InlineReader),
    "OCR, batch 1, inference": lambda: written(lambda: decoders.TextReader(batch=1), "search"),
    "SpeechBrain, GRU 1,024, training": lambda: of_library(
        speechbrain, "train", batch=8, steps=30, hidden=1024
    ),
    "SpeechBrain, beam 8, inference": speechbrain_beams,
    "Tacotron2, batch 8, training": lambda: tacotron2(8, True),
    "Tacotron2, batch 1, inference": lambda: tacotron2(1, False),
    "pointer-generator, batch 8, training": lambda: called(
        decoders.Summariser, repeats_its_projection=False
    ),
    "mask from floats, 3 batches, inference": lambda: recogniser(project_once=_project_once),
    "Listen, Attend and Spell, 3 batches, training": speller,
    "Listen, Attend and Spell, 3 batches, inference": speller,
    "wide coverage, 3 batches, training": formulas,
    "wide coverage, 3 batches, inference": formulas,
    "window from item(), 4 batches, inference": lambda: windows(project_once=_project_once),
    "JoeyNMT, training": lambda: of_library(models.joeynmt, "train", **JOEYNMT),
    "JoeyNMT, inference": lambda: of_library(models.joeynmt, "search", **JOEYNMT),
    "tutorial, 10 calls, training": lambda: called(decoders.Tutorial),
    "lean loop, 10 calls, training": lambda: called(LeanTutorial, repeats_its_projection=False),
    "tutorial, 10 calls, inference": lambda: written(decoders.Tutorial, "search"),
    "uncapturable, 10 calls, training": lambda: called(
        decoders.Uncapturable, repeats_its_projection=False
    ),
    "uncapturable, 10 calls, inference": lambda: written(decoders.Uncapturable, "search", False),
    "no attention, 10 calls, training": lambda: called(
        decoders.NoAttention, repeats_its_projection=False
    ),
    "no attention, 10 calls, inference": lambda: called(
        decoders.NoAttention, repeats_its_projection=False
    ),
}


# The inference workloads that are also timed in int8, inside the block and outside.
QUANTIZED = ("SLANeXt", "OCR", "Tacotron2", "Listen", "wide coverage", "tutorial", "uncapturable")


def each_call(name, workload, model, seed=0):
    """The results of each call of one round. Whatever its seed, a round holds the same work."""
    runs = [functools.partial(workload.run, size=x, seed=seed) for x in workload.sizes]
    task = models.trained if name.endswith("training") else models.searched
    for run in runs or [workload.run] * calls_of(name, workload):
        yield task(models.Case(model, "", run, run), model)


def results(name, workload, model, block=contextlib.nullcontext, seed=0):
    """Run one round, and give the results of its last call."""
    with block(model):
        return collections.deque(each_call(name, workload, model, seed), maxlen=1)[0]


def calls_of(name, workload):
    return len(workload.sizes) or (10 if "10 calls" in name else 1)
