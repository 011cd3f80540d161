"""The translator's encoder and step, as one Program."""

import itertools

import pytest
import torch

import attnfast
from attnfast.rnnsearch import ModelConfig, RNNsearch
from attnfast.rnnsearch.config import ATTENTIONS, CELLS, END, PAD
from attnfast.rnnsearch.search import decoder_of
from tests.engine.any_size import check_any_size

WORDS = 20
QUICK = [
    ("additive", "gru", 1, False, False),
    ("none", "lstm", 2, True, False),
    ("scaled_dot", "lstm", 1, False, True),
    ("location", "gru", 2, True, True),
]
# Half of the combinations, among which each attention still meets any three options in every way.
ALL = [
    (attention, CELLS[a], 1 + b, c, a ^ b ^ c)
    for attention, a, b, c in itertools.product(ATTENTIONS, *[[False, True]] * 3)
]


def call(beams, *lengths):
    source = torch.randint(END, WORDS, (len(lengths), max(lengths)))
    source[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = PAD
    return torch.randint(WORDS, (len(lengths), beams)), source


@pytest.mark.parametrize(
    ("attention", "cell", "layers", "int8", "need_weights"),
    [*QUICK, *[pytest.param(*x, marks=pytest.mark.slow) for x in ALL if x not in QUICK]],
)
def test_one_program_on_kernels_serves_all_sizes(attention, cell, layers, int8, need_weights):
    config = ModelConfig(WORDS, WORDS, 8, 12, 8, attention, cell=cell, layers=layers, locations=30)
    model = RNNsearch(config).eval()
    model = attnfast.quantize(model) if int8 else model
    step, _, output = decoder_of(model, [[END]], need_weights)

    def first_step(tokens, source):
        memory, first = model.encode(source)
        first = [x[:, None].expand(-1, tokens.shape[1], -1).contiguous() for x in first]
        features, (cells, _), weights = step(tokens, (first, memory))
        return [output(features), *cells, *([] if weights is None else [weights])]

    others = call(2, 1, 30), call(70, 2, 3, 4, 5), call(3, 6), call(1, 3, 2), call(1, 1)
    if not need_weights:  # as written, the weights stop at the longest source
        tokens, source = call(2, 4)
        others += ((tokens, torch.nn.functional.pad(source, (0, 3), value=PAD)),)
    program = check_any_size(first_step, call(4, 5, 2, 3), *others)
    assert not any(x.kind.endswith("sequence") for x in program.step)
