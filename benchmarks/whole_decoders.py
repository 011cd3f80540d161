"""The decoders that are timed inside `attnfast.fused`. None of them knows of attnfast."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from tests.integrations import decoders, models
from tests.integrations.hosts import host


class Workload(NamedTuple):
    model: torch.nn.Module
    run: Callable  # of the model or a copy; it gives tensors, the first of them a loss in training
    project_once: Callable | None = None  # edits a copy, if the model projects at every step


def written(kind, method="forward", repeats_its_projection=True):
    def edit(model):
        model.project_once = True

    return Workload(
        kind(), lambda x: getattr(x, method)(), edit if repeats_its_projection else None
    )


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
    "JoeyNMT, training": lambda: of_library(models.joeynmt, "train", **JOEYNMT),
    "JoeyNMT, inference": lambda: of_library(models.joeynmt, "search", **JOEYNMT),
    "tutorial, 10 calls, training": lambda: called(decoders.Tutorial),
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


def results(name, workload, model, block=contextlib.nullcontext):
    case = models.Case(model, "", workload.run, workload.run)
    with block(model):
        for _ in range(calls_of(name)):
            last = (models.trained if name.endswith("training") else models.searched)(case, model)
    return last


def calls_of(name):
    return 10 if "10 calls" in name else 1
