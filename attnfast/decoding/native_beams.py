"""Starts and reads the search of csrc/cpu/search/search.h. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from typing import Any

from attnfast import heuristics
from attnfast.decoding.hypothesis import NO_TOKEN, Hypothesis, NotANumberError
from attnfast.decoding.rules import Rules, Sentences

# From the rows that led to each hypothesis, among those of all steps, to each one's outputs.
PickOutputs = Callable[[list[list[int]]], Sequence[Any]]


def start_beams(
    module: Any, instruction_set: str, rules: Rules, sentences: Sentences, seeds: Any
) -> Any:
    thresholds = heuristics.WIDE_BEAM, heuristics.FREE_ROWS, heuristics.FEWEST_SLOTS
    return module.Search(
        *(instruction_set, rules.kernel_options(0), rules.width, rules.n_best),
        *(rules.ends, rules.forbidden, thresholds, sentences.starts, sentences.limits),
        sentences.prefixes or (),
        seeds.tolist() if rules.samples else (),
    )


def hypotheses_of(beams: Any, pick_outputs: PickOutputs | None) -> list[list[Hypothesis]]:
    if (sentence := beams.sentence_with_nan()) >= 0:
        raise NotANumberError.of(sentence)
    found = beams.hypotheses(pick_outputs is not None)
    outputs = iter(pick_outputs([x[-1] for own in found for x in own]) if pick_outputs else ())
    for own in found:
        for at, (tokens, score, is_cut, end, token_scores, _) in enumerate(own):
            own[at] = one = Hypothesis(tokens, score, is_cut)
            one.end, one.token_scores = None if end == NO_TOKEN else end, token_scores
            one.outputs = next(outputs, None)
    return found
