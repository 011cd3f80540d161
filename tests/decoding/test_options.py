"""Every option with every other, in each form of the search, against plain Python."""

import collections
import copy
import math
import pickle
import tracemalloc

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from tests.decoding.chains import Chain, PlainSearch, assert_alike, assert_equal, identity_of
from tests.decoding.test_generate import constant, each_form, seeds

# Shrinking an example that captures takes minutes.
quick = settings(max_examples=25, phases=[Phase.generate])


@st.composite
def cases(draw, words, longest):
    def for_each(strategy):
        return [draw(strategy) for _ in range(2)]

    ends = draw(st.sampled_from([[0], [0], [words - 1, 0]]))
    others = st.sampled_from([x for x in range(words) if x not in ends])
    least = draw(st.integers(0, 2))
    limits = for_each(st.integers(least, longest).map(lambda x: longest + least - x))
    chain = Chain(draw(seeds), 2, words, impossible=draw(st.sampled_from([0, 0, 0.2, 0.5])))
    return chain, {
        "start": for_each(st.integers(0, words - 1)),
        "end": ends,
        "min_length": least,
        "max_length": limits,
        "prefix": [draw(st.lists(others, max_size=min(limit, 3))) for limit in limits],
        "forbidden": draw(st.sets(others, max_size=1)),
        "no_repeat_ngram": draw(st.sampled_from([0, 0, 1, 2])),
        "length_penalty": draw(st.sampled_from([0, 0.6, 1, 2])),
        "log_softmax": draw(st.booleans()),
    }


def plain(chain, **options):
    return [PlainSearch(chain, at, **options).search() for at in range(len(chain.biases))]


@quick
@given(cases(words=4, longest=4), st.integers(1, 121))
def test_a_wide_beam_is_exhaustive_search(form, case, n_best):
    chain, options = case
    expected = plain(chain, beam=math.inf, n_best=n_best, **options)
    assert_equal(chain.generate(beam=121, n_best=n_best, **options), expected)


@quick
@given(cases(words=12, longest=9), st.integers(2, 20), st.data())
def test_a_narrow_beam_is_plain_beam_search(form, case, beam, data):
    chain, options = case
    options |= {"beam": beam, "n_best": data.draw(st.integers(1, beam))}
    assert_equal(chain.generate(**options), plain(chain, **options))


@settings(quick, max_examples=12)
@given(
    cases(words=4, longest=3),
    st.sampled_from([0.4, 1, 2.5]),
    st.sampled_from([0, 2, 3]),
    st.sampled_from([1, 0.9, 0.6]),
)
def test_samples_follow_the_exact_distribution(form, case, temperature, top_k, top_p):
    chain, options = case
    options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "n_best": 1000}
    for sentence, samples in enumerate(chain.generate(**options)):
        exact = {
            identity_of(x[0]): x for x in PlainSearch(chain, sentence, **options).distribution()
        }
        assert [x.score for x in samples] == sorted([x.score for x in samples], reverse=True)
        for identity, sample in {identity_of(x): x for x in samples}.items():
            assert_alike(sample, exact[identity][0])
        counts = collections.Counter(map(identity_of, samples))
        for identity, (_, chance) in exact.items():
            assert_binomial(counts[identity], 1000, chance)


def assert_binomial(count, draws, chance):
    assert abs(count - draws * chance) <= 5 * math.sqrt(abs(draws * chance * (1 - chance))) + 2


@each_form
def test_samples_are_independent_across_slots_steps_and_sentences(backend):
    options = {
        "start": 1,
        "end": 2,
        "min_length": 2,
        "max_length": 2,
        "temperature": 1,
        "n_best": 2,
    }
    with attnfast.use_backend(backend):
        ranked = attnfast.generate(
            lambda _, x: (x, x), torch.zeros(8000, 3), nn.Identity(), **options
        )
    flips = [(*a.tokens, *b.tokens) for a, b in ranked]  # all scores tie, so order says nothing
    of_neighbours = [(*a[:2], *b[:2]) for a, b in zip(flips[::2], flips[1::2], strict=True)]
    for outcomes in (flips, of_neighbours):
        counts = collections.Counter(outcomes)
        assert len(counts) == 16
        for count in counts.values():
            assert_binomial(count, len(outcomes), 1 / 16)


SAMPLES = {"temperature": 1.5, "top_k": 9, "top_p": 0.95, "n_best": 7, "max_length": [20, 9, 14]}


def test_one_seed_gives_one_result_in_every_form(form):
    chain = Chain(0, sentences=3, words=12)
    actual = chain.generate(seed=5, beam=2, **SAMPLES)
    assert chain.generate(seed=6, **SAMPLES) != actual
    with attnfast.use_backend("reference"):
        assert_equal(actual, chain.generate(seed=5, cuda_graph=False, **SAMPLES))


def test_only_sampling_advances_a_generator_and_only_its_own():
    chain, own = Chain(0, sentences=3, words=12), torch.Generator().manual_seed(0)
    before = torch.get_rng_state()
    chain.generate(max_length=5, generator=None)
    first, second = (chain.generate(generator=own, **SAMPLES) for _ in range(2))
    assert first != second and torch.equal(before, torch.get_rng_state())
    assert chain.generate(generator=None, **SAMPLES) == first  # torch's own was seeded with 0


@each_form
@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-9}])
def test_the_narrowest_sampling_is_greedy(backend, cut):
    chain = Chain(3, sentences=5, words=12)
    with attnfast.use_backend(backend):
        sampled = chain.generate(max_length=9, **{"temperature": 1} | cut)
        assert_equal(sampled, chain.generate(max_length=9))


def test_scores_that_rise_late_are_waited_for(form):
    def step(tokens, count):
        late = torch.where(count == 12, 100.0, -1.0)
        return torch.stack(
            [torch.where((count == 0) | (count == 13), 0.0, -1e3), late, late - 1], -1
        ), count + 1

    options = {"start": 1, "end": 0, "max_length": 13, "length_penalty": 0, "log_softmax": False}
    for best, *_ in attnfast.generate(step, torch.zeros(2), nn.Identity(), beam=3, **options):
        assert best == ([1] * 13, 88, False) and best.token_scores == [*[-1] * 12, 100, 0]


@pytest.mark.parametrize("log_softmax", [True, False])
def test_the_steps_own_log_softmax_is_as_written(cpu, captures_at_once, log_softmax):
    def search(state):
        def step(tokens, x):
            return x, x - torch.where(x < -40, math.inf, 1)

        options = {"min_length": 9, "max_length": 9, "log_softmax": log_softmax}
        return attnfast.generate(step, state, nn.LogSoftmax(-1), start=1, end=0, beam=2, **options)

    (best,), _ = search(torch.zeros(2, 3))
    assert best.score == pytest.approx(-math.log(3))
    with pytest.raises(ValueError, match="sentence 0 hold NaN"):
        search(torch.full((2, 3), -36.0))  # it makes NaN of a row that is all -inf


@each_form
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [
        {"log_softmax": False},
        {"temperature": 1},
        {"prefix": [[2, 2]]},
        {"beam": 20, "log_softmax": False},
    ],
    ids=str,
)
def test_no_option_hides_a_logit_that_is_no_number(backend, bad, options):
    with attnfast.use_backend(backend), pytest.raises(ValueError, match="sentence 0 hold NaN"):
        constant(torch.tensor([0, bad, 1]), max_length=2, forbidden=[1], **options)


@pytest.mark.parametrize("options", [{"beam": 3}, {"temperature": 1}], ids=str)
@pytest.mark.parametrize("last", ["no end", "nothing"])
def test_hypotheses_that_cannot_end_come_back_truncated(form, options, last):
    chain = Chain(0, words=6)

    def step(tokens, state):
        logits, new, _ = chain.step(tokens, state[0])
        is_barred = (torch.arange(6, device=tokens.device) == 0) | (
            state[1][..., None] == (5 if last == "nothing" else -1)
        )
        return logits.masked_fill(is_barred, -math.inf), (new, state[1] + 1)

    state = (torch.zeros(2, dtype=torch.int64), chain.biases), torch.zeros(2)
    options = options | {"start": 1, "end": 0, "max_length": 5, "n_best": 3}
    for ranked in attnfast.generate(step, state, chain.output, **options):
        assert [(len(x.tokens), x.truncated, x.end, x.token_scores[5:]) for x in ranked] == [
            (5, True, None, [0])
        ] * 3
        assert all(sum(x.token_scores) == pytest.approx(6 * x.score) for x in ranked)


@each_form
@pytest.mark.parametrize(
    "options", [{}, {"beam": 15}, {"beam": 16}, {"temperature": 0.01}], ids=str
)
def test_a_hypothesis_is_truncated_only_if_it_was_cut(backend, options):
    def step(tokens, count):
        return torch.stack([(count - 3.5) * 20, count * 0, count * 0 - 9], -1), count + 1

    options = options | {"start": 1, "end": 0, "max_length": [3, 4, 5], "length_penalty": 0}
    with attnfast.use_backend(backend):
        ranked = attnfast.generate(step, torch.zeros(3), nn.Identity(), **options)
    assert [(len(x.tokens), x.truncated) for (x,) in ranked] == [(3, True), (4, False), (4, False)]


def test_outputs_are_copies_that_last_across_calls_of_a_loop(form):
    def step(tokens, state):
        logits, count = state
        count += 1
        wide = count[..., None].expand(-1, -1, 20_000)
        return logits, state, [count, wide, logits[..., :0], logits.half(), count > 3]

    state = torch.randn(2, 5), torch.zeros(2)
    options = {"start": 1, "end": 0, "min_length": 20, "max_length": 20, "beam": 2}
    for at, (best,) in enumerate(attnfast.generate(step, state, nn.Identity(), **options)):
        count, wide, empty, logits, flags = best.outputs
        assert count.tolist() == wide[:, -1].tolist() == list(range(1, 22))
        assert empty.shape == (21, 0) and flags.tolist() == [False] * 3 + [True] * 18
        assert torch.equal(logits, state[0][at].half().expand(21, -1))
        assert wide.untyped_storage().nbytes() == wide.nbytes


@pytest.mark.parametrize(
    "options", [{"beam": 1}, {"beam": 3}, {"beam": 40}, {"temperature": 1, "n_best": 3}], ids=str
)
@pytest.mark.parametrize("ends", [[5], [5, 4]], ids=str)
def test_a_step_is_never_fed_an_end(form, options, ends):
    """Vacant slots and finished sentences are stepped too, and this table has no row for an end."""
    table, limits = torch.randn(6 - len(ends), 6), [0, 3, 12]

    def step(tokens, state):
        return (state := (state + table[tokens]).tanh()), state

    options = options | {"start": 1, "end": ends, "max_length": limits, "prefix": [[], [], [2] * 9]}
    ranked = attnfast.generate(step, torch.randn(3, 6), nn.Identity(), **options)
    assert len(ranked[0][0].tokens) == 0 and len(ranked[2][0].tokens) >= 9


def test_a_hypothesis_is_a_triple_that_keeps_its_extras():
    ((best,), _) = Chain(0).generate(max_length=3, min_length=2)
    tokens, score, truncated = best
    assert best == (tokens, score, truncated) == (best.tokens, best.score, best.truncated)
    assert_alike(pickle.loads(pickle.dumps(best)), best)
    assert_alike(copy.deepcopy(best), best)
    assert_alike(best._replace(score=score), best)
    released = b"\x80\x02cattnfast.decoding.generation\nHypothesis\n"
    released += b"]K\x05aG\xbf\xf0\0\0\0\0\0\0\x89\x87\x81."
    assert pickle.loads(released) == ([5], -1.0, False)


def test_options_may_be_tensors_and_arrays():
    chain, options = Chain(0, words=6), {"start": [1, 2], "end": [0, 5], "max_length": [4, 6]}
    options["prefix"] = [[3, 4], [2, 2]]
    expected = chain.generate(**options)
    assert_equal(chain.generate(**{x: torch.tensor(y) for x, y in options.items()}), expected)
    arrays = {x: torch.tensor(y).numpy() for x, y in options.items()}
    assert_equal(chain.generate(**arrays), expected)


@pytest.mark.parametrize("options", [{"beam": 2}, {"temperature": 1, "top_k": 10**9}], ids=str)
def test_memory_follows_the_tokens_really_made(form, options):
    def step(tokens, count):
        logits = torch.stack([(count - 20) * 50, count * 0, count * 0 - 1], -1)
        return logits, count + 1, logits

    options = options | {"start": 1, "end": 0, "max_length": 10**9}
    for ngram in (0, 10**8):
        with torch.profiler.profile(profile_memory=True) as profile:
            ranked = attnfast.generate(
                step, torch.zeros(2), nn.Identity(), no_repeat_ngram=ngram, **options
            )
        assert all(len(best.tokens) in (20, 21) for (best,) in ranked)
        assert 0 < max(x.cpu_memory_usage for x in profile.events()) <= 2**20


@pytest.mark.parametrize(
    ("sentences", "options", "message"),
    [
        (1, {"forbidden": range(1, 10**12)}, "forbidden must have at most 1,000,000 tokens"),
        (1, {"end": range(1001)}, "end must have at most 1,000 tokens"),
        (1, {"start": range(10**12)}, "one for each of the state's 1 sentences"),
        (1, {"max_length": torch.ones(1).expand(10**12)}, "one for each of the state's 1 sen"),
        (4096, {"prefix": [range(1, 10**9)] * 4096}, "at most 1,024 tokens in a batch this large"),
        (2**22 + 1, {}, "at most 4,194,304 sentences with beam=1, got 4,194,305: split the batch"),
        (269, {"beam": 1000}, "at most 268 sentences with beam=1000"),
        (4195, {"n_best": 1000, "temperature": 1}, "at most 4,194 sentences with n_best=1000"),
    ],
)
def test_sizes_past_a_limit_are_refused_before_they_take_memory(sentences, options, message):
    state, options = (
        torch.ones(1).expand(sentences),
        {"start": 1, "end": 0, "max_length": 10**9} | options,
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            attnfast.generate(print, state, print, **options)
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
