import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError
from attnfast.rnnsearch.batching import bucket, encode_pairs, rest_of_epoch
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.vocabulary import Vocabulary


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30))), st.integers(1, 100))
def test_batches_hold_every_pair_once_within_the_budget(lengths, budget):
    examples = [([index] * m, [index] * n) for index, (m, n) in enumerate(lengths)]
    batches = bucket(examples, budget, "one")
    assert sorted(example for batch in batches for example in batch) == examples
    for batch in batches:
        longest = max(len(side) for example in batch for side in example)
        assert len(batch) == 1 or len(batch) * longest <= budget
    # Resuming finds its place in an epoch from the number of updates.
    assert len(bucket(examples, budget, "two")) == len(batches)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 4)), min_size=1, max_size=4))
def test_an_epoch_sees_each_example_once_however_often_its_budget_changes(changes):
    examples = [([n] * (1 + n % 7), [n] * (1 + n % 5)) for n in range(30)]
    seen, stages = [], []
    for budget, count in changes:
        stages.append([budget, 0])
        batches = rest_of_epoch(examples, stages, "seed")
        assert len(batches) <= len(bucket(examples, budget))  # or the schedule would step back
        seen += batches[:count]
        stages[-1][1] = len(batches[:count])
    seen += rest_of_epoch(examples, stages, "seed")
    assert sorted(example for batch in seen for example in batch) == examples


def test_skipped_pairs_are_counted_by_reason():
    vocabulary = Vocabulary.learn(["a b"], 20)
    pairs = [("a", "b"), ("", "b"), ("a", ""), ("a", "b b b b"), ("a a a", "b")]
    examples, counts = encode_pairs(Corpus(pairs), vocabulary, vocabulary, max_length=3)
    assert len(examples) == 2
    assert counts == (
        "2 pairs; skipped 2 with an empty side (first at line 2); "
        "skipped 1 longer than max_length 3 (first at line 4)"
    )


def test_a_vocabulary_is_learnt_from_a_long_line_without_spaces():
    text = "猫犬" * 20_000
    vocabulary = Vocabulary.learn([text], 12)
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_the_vocabulary_size_that_an_error_suggests_is_enough():
    with pytest.raises(InputError, match=r"raise size to at least 13$"):
        Vocabulary.learn(["abcd efgh"], 6)
    assert len(Vocabulary.learn(["abcd efgh"], 13)) == 13
