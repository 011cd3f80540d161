"""A model whose scores are looked up, and searches of it in plain Python."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn

import attnfast


class Found(NamedTuple):
    tokens: list
    end: int | None
    token_scores: list
    truncated: bool
    score: float
    outputs: dict


def log_sum_exp(values):
    largest = max(values)
    return largest + math.log(sum(math.exp(x - largest) for x in values))


class Chain:
    """The next token's logits depend on the sentence and on the last two tokens."""

    def __init__(self, seed, sentences=2, words=4, impossible=0.0, device=None):
        drawn = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        table = torch.randn(words, words, words, **drawn)
        table[torch.rand(table.shape, **drawn) < impossible] = -math.inf
        self.table = table.to(device or torch.get_default_device())
        self.biases = torch.randn(sentences, words, **drawn).to(self.table.device)
        self.output = nn.Identity()

    def step(self, tokens, state):
        before, bias = state
        logits = self.table.flatten(0, 1)[before * len(self.table) + tokens] + bias
        return logits, (tokens, bias), {"logits": logits, "fed": (tokens, None)}

    def generate(self, seed=0, **options):
        state = self.biases.new_zeros(len(self.biases), dtype=torch.int64), self.biases
        options = {"start": 1, "end": 0, "generator": torch.Generator().manual_seed(seed)} | options
        return attnfast.generate(self.step, state, self.output, **options)


class PlainSearch:
    """Of one sentence, with the options of `generate`."""

    def __init__(self, chain, sentence, **options):
        def own(name, default):
            given = options.get(name, default)
            return given[sentence] if isinstance(given, list) else given

        self.logits = (chain.table + chain.biases[sentence]).tolist()
        self.start, self.limit, self.prefix = (
            own("start", 1),
            own("max_length", 0),
            own("prefix", ()),
        )
        self.ends = options.get("end", [0])
        defaults = {"min_length": 0, "no_repeat_ngram": 0, "forbidden": (), "length_penalty": 1}
        defaults |= {"beam": 1, "n_best": 1, "log_softmax": True, "top_k": 0, "top_p": 1}
        self.options = defaults | options

    def logits_after(self, tokens):
        before, last = [0, self.start, *tokens][-2:]
        return self.logits[before][last]

    def scores_after(self, tokens):
        """Of the tokens that may come next, if there is no limit."""
        logits, options = self.logits_after(tokens), self.options
        is_normalised = options["log_softmax"] and max(logits) > -math.inf
        shift = log_sum_exp(logits) if is_normalised else 0
        return {
            t: x - shift for t, x in enumerate(logits) if x > -math.inf and self.allows(tokens, t)
        }

    def allows(self, tokens, token):
        if len(tokens) < len(self.prefix):
            return token == self.prefix[len(tokens)]
        if token in self.ends:
            return len(tokens) >= self.options["min_length"]
        size, path = self.options["no_repeat_ngram"], [*tokens, token]
        is_repeat = size and any(path[at:][:size] == path[-size:] for at in range(len(path) - size))
        return not is_repeat and token not in self.options["forbidden"]

    def found(self, tokens, end, truncated):
        steps = [tokens[:at] for at in range(len(tokens) + 1)]
        pairs = zip(steps, [*tokens, end], strict=True)
        scores = [0.0 if token is None else self.scores_after(x)[token] for x, token in pairs]
        score = sum(scores) / len(steps) ** self.options["length_penalty"]
        logits, fed = [self.logits_after(x) for x in steps], [self.start, *tokens]
        outputs = {"logits": torch.tensor(logits), "fed": (torch.tensor(fed), None)}
        return Found(tokens, end, scores, truncated, score, outputs)

    def search(self):
        """It never stops early. With an infinite beam it is exhaustive."""
        living, finished = [([], 0.0)], []
        for length in range(self.limit + 1):
            candidates = []
            for tokens, total in living:
                scores = self.scores_after(tokens)
                is_cut = (
                    length == self.limit
                    and max(scores, key=scores.get, default=None) not in self.ends
                )
                usable = [x for x in scores if length < self.limit or x in self.ends]
                candidates += [(total + scores[x], tokens, x, is_cut) for x in usable]
            if length == self.limit and not candidates and not finished:
                finished = [self.found(tokens, None, True) for tokens, _ in living]
            room = min(self.options["beam"] - len(finished), len(candidates))
            living = []
            for total, tokens, token, is_cut in sorted(candidates, reverse=True)[:room]:
                if token in self.ends:
                    finished.append(self.found(tokens, token, is_cut))
                else:
                    living.append(([*tokens, token], total))
        return sorted(finished, key=lambda x: -x.score)[: self.options["n_best"]]

    def chances_after(self, tokens):
        scores, options = self.scores_after(tokens), self.options
        ranked = sorted(scores, key=lambda x: -scores[x])[: options["top_k"] or None]
        weights = {
            x: math.exp((scores[x] - scores[ranked[0]]) / options["temperature"]) for x in ranked
        }
        kept = {}
        for token, weight in weights.items():
            if sum(kept.values()) < options["top_p"] * sum(weights.values()):
                kept[token] = weight
        return {token: weight / sum(kept.values()) for token, weight in kept.items()}

    def distribution(self, tokens=(), chance=1.0):
        """Each sample that can be drawn, and its probability."""
        tokens, rest = list(tokens), 1.0
        for token, own in self.chances_after(tokens).items():
            if token in self.ends:
                rest -= own
                yield self.found(tokens, token, False), chance * own
            elif len(tokens) < self.limit:
                yield from self.distribution([*tokens, token], chance * own)
        if len(tokens) == self.limit and rest > 1e-12:
            ends = {x: score for x, score in self.scores_after(tokens).items() if x in self.ends}
            yield self.found(tokens, max(ends, key=ends.get, default=None), True), chance * rest


def identity_of(hypothesis):
    return tuple(hypothesis.tokens), hypothesis.end, hypothesis.truncated


def assert_alike(actual, expected):
    assert identity_of(actual) == identity_of(expected)
    assert actual.score == pytest.approx(expected.score, abs=1e-4)
    assert actual.token_scores == pytest.approx(expected.token_scores, abs=1e-5)
    assert list(actual.outputs) == ["logits", "fed"] and actual.outputs["fed"][1] is None
    assert actual.outputs["logits"].tolist() == expected.outputs["logits"].tolist()
    assert actual.outputs["fed"][0].tolist() == expected.outputs["fed"][0].tolist()


def assert_equal(actual, expected):
    """Paths that visit the same pairs of tokens in another order tie, so order is by identity."""
    for own, other in zip(actual, expected, strict=True):
        assert [x.score for x in own] == pytest.approx([x.score for x in other], abs=1e-4)
        known = {identity_of(x): x for x in other}
        for one in own:
            if identity_of(one) in known or one.score != pytest.approx(own[-1].score, abs=1e-5):
                assert_alike(one, known[identity_of(one)])
