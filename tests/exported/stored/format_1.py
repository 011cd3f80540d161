"""Wrote the files of format 1 beside it, when run as `python -m tests.exported.stored.format_1`.

Every later release must read them, so they are never written again. A new format gets new files.
"""

import json
from pathlib import Path

import numpy as np
from torch import nn

import attnfast
from attnfast import heuristics
from tests.exported.common import SEARCH, WIDTH, Case
from tests.exported.models import Listener, Recurrent

FOLDER = Path(__file__).parent
RESULTS = FOLDER / "format_1.json"
_LENGTHS = np.array([12, 9])
INPUTS = {
    "float": (np.sin(np.arange(24 * WIDTH, dtype=np.float32)).reshape(2, 12, WIDTH), _LENGTHS),
    "int8": (np.arange(24).reshape(2, 12) % 11, _LENGTHS),
}


def results_of(name):
    decoder = attnfast.load(FOLDER / f"format_1_{name}.safetensors")
    found = decoder.generate(INPUTS[name], **SEARCH, min_length=3)
    return [{"tokens": x.tokens, "scores": x.token_scores} for ranked in found for x in ranked]


if __name__ == "__main__":
    heuristics.SMALLEST_INT8_MODEL = 0
    models = {"float": Listener(), "int8": attnfast.quantize(Recurrent(kind=nn.LSTM))}
    for name, model in models.items():
        Case.of(FOLDER / f"format_1_{name}.safetensors", model).check(model.inputs(2, 12))
    RESULTS.write_text(json.dumps({name: results_of(name) for name in models}) + "\n")
