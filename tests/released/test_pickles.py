"""What version 0.1.0 pickled loads, gives the results it gave, and can be pickled again."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import attnfast
from attnfast.rnnsearch import InputError
from attnfast.rnnsearch.search import BeamResult
from attnfast.support.moved import MOVED
from tests.released import objects
from tests.released.objects import FOLDER, QUERY, TOKENS


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def load(name):
        stored = torch.load(FOLDER / name, weights_only=False)
        return stored if request.param == "as stored" else pickle.loads(pickle.dumps(stored))

    return load


def test_layers_and_their_memories(load, cpu):
    fresh = objects.layers()
    for name, (layer, memory, expected) in load("objects.pt")["layers"].items():
        fresh[name].load_state_dict(layer.state_dict())
        assert_close(layer(QUERY, memory), expected, msg=name)
        assert_close(layer(QUERY, memory.select([0, 1])), expected, msg=name)
        assert_close(layer(QUERY, objects.prepare(layer)), expected, msg=name)
        assert_close(fresh[name](QUERY, memory), expected, msg=name)


def test_a_memory_of_projected_keys(load, cpu):
    memory, expected = load("objects.pt")["memory"]
    assert_close(memory.attend(QUERY, need_weights=True), expected)


def test_translators_and_their_errors(load, cpu):
    stored = load("objects.pt")
    for (model, expected), fresh in zip(stored["translators"], objects.translators(), strict=True):
        fresh.load_state_dict(model.state_dict())
        assert_close([model(TOKENS, TOKENS), fresh(TOKENS, TOKENS)], [expected] * 2)
    assert type(stored["error"]) is InputError


def test_a_patched_model(load, cpu, small_problems_count):
    objects.speechbrain()
    layer, expected = load("patched.pt")
    for _ in range(3):  # the third is served
        assert_close(objects.use_patched(layer), expected)
    assert attnfast.unpatch(layer) == [""]


def test_a_result_of_the_translators_search():
    released = b"\x80\x02cattnfast.rnnsearch.search\nHypothesis\n)\x81}"
    released += b"(Vtokens\n]K\x05aVscore\nG\xbf\xf0\0\0\0\0\0\0Valignment\nNub."
    assert pickle.loads(released) == BeamResult([5], -1.0)


def test_each_moved_name_loads_in_a_process_that_has_not_imported_attnfast():
    names = [f"attnfast.{old}".rpartition(".") for old in MOVED]
    stored = [f"c{module}\n{name}\n.".encode() for module, _, name in names]
    show = "print(f'{x.__module__}.{x.__name__}')"
    program = f"import pickle\nfor x in map(pickle.loads, {stored}): {show}"
    found = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert found.split() == [f"attnfast.{new}" for new in MOVED.values()]
