"""Files that are damaged, foreign, newer or older."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import attnfast
from attnfast.exported import expressions, storage
from tests.exported.common import SEARCH, as_arrays
from tests.exported.stored import format_1


def assert_damaged(path, contents, why=""):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))} is damaged.*{why}"):
        attnfast.load(path)


@pytest.mark.parametrize("name", format_1.INPUTS)
def test_a_file_of_format_1_gives_its_recorded_results(name):
    recorded = json.loads(format_1.RESULTS.read_text())[name]
    assert len(recorded) == 4
    for actual, expected in zip(format_1.results_of(name), recorded, strict=True):
        assert actual["tokens"] == expected["tokens"]
        assert actual["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_a_file_has_no_folders_name(case):
    assert "common.py:" in (text := storage.unpacked(case.path)[0]) and "/common.py" not in text


def test_a_cut_or_lengthened_file(case, path):
    whole = case.path.read_bytes()
    for length in [*range(20), *range(20, len(whole), 97), len(whole) - 1]:
        assert_damaged(path, whole[:length])
    assert_damaged(path, whole + bytes(8))


def test_a_flipped_bit(case, path):
    whole = case.path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    version, padding = whole.index(b'format":"1') + 9, range(len(whole[:header].rstrip()), header)
    for at in {*range(64), *range(64, len(whole), 41)} - {version, *padding}:
        flipped = whole[at] ^ 1 << at % 7
        assert_damaged(path, whole[:at] + bytes([flipped]) + whole[at + 1 :])


def test_a_foreign_file(path):
    assert_damaged(path, safetensors.numpy.save({"weight": np.ones(3)}), "attnfast.export")
    assert_damaged(path, b"PK\x03\x04" + bytes(100))


def test_a_missing_file_raises_the_usual_error(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        attnfast.load(path)
    with pytest.raises(TypeError, match="path must be a string or a path, got int"):
        attnfast.load(0)


def test_a_newer_format_asks_for_an_upgrade(case, path):
    whole = case.path.read_bytes()
    path.write_bytes(whole.replace(b'format":"1', b'format":"2'))
    with pytest.raises(ValueError, match=r"has format 2, .* up to format 1: upgrade attnfast"):
        attnfast.load(path)
    assert_damaged(path, whole.replace(b'format":"1', b'format":"0'), "format 0")


def repacked(case, change):
    text, arrays = storage.unpacked(case.path)
    change(described := json.loads(text))
    return storage.packed(json.dumps(described), arrays)


def last_view(described):
    """The buffer, shape, strides, offset and dtype of a step's last result."""
    return described["program"]["step"][-1]["results"][0]["view"]


def with_a_huge_buffer(described, first_size=2**40):
    """Two operations fill it, of which the second makes it huge by a stride."""
    for layout in ([first_size], [1]), ([2], [2**40 - 1]):
        fill = {"view": [999, *layout, 0, "float32"]}
        zeros = {"name": "aten.zeros.default", "arguments": {"named": {}}, "results": [fill]}
        described["encoder"].append(described["encoder"][0] | zeros)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda x: last_view(x).__setitem__(0, max(x["weights"].values())), "writes to a weight"),
        (lambda x: last_view(x).__setitem__(4, "int8"), "it reads .*int8"),
        (lambda x: last_view(x).__setitem__(3, {"size": [[["s0"], 1]]}), "does not follow"),
        (lambda x: x["weights"].popitem(), "reads what nothing writes"),
        (lambda x: x["inputs"][1].pop(), "inputs are not those of their nest"),
        (lambda x: x["program"]["inputs"][0]["view"].__setitem__(4, "bool"), "its tokens"),
        (lambda x: x["conditions"].append("__import__('os')"), "no arithmetic on sizes"),
        (lambda x: x["program"]["inputs"][-1]["view"][1].__setitem__(0, 2**62), "a tensor of"),
        (lambda x: last_view(x)[2].__setitem__(0, 2**31 - 1), "a tensor of"),
        (with_a_huge_buffer, "a tensor of 1099511627776 elements"),
        (lambda x: with_a_huge_buffer(x, first_size=1), "a tensor of 1099511627776 elements"),
    ],
)
def test_what_export_never_writes_is_not_loaded(case, path, change, why):
    assert_damaged(path, repacked(case, change), why)


def test_an_operation_that_a_kernel_refuses(case, model, path):
    path.write_bytes(repacked(case, lambda x: last_view(x).__setitem__(3, 10**6)))
    with pytest.raises(ValueError, match=r"file is damaged.*operands within their buffers"):
        attnfast.load(path).generate(as_arrays(model.inputs(2, 5)), **SEARCH)


@pytest.mark.parametrize("lost", ["key_projection", "history", "filters"])
def test_an_attention_that_lacks_a_part_of_its_key_term(case, model, path, lost):
    def change(described):
        (attend,) = [x for x in described["program"]["step"] if "attend" in x["name"]]
        attend["arguments"]["named"][lost] = {}

    path.write_bytes(repacked(case, change))
    with pytest.raises(ValueError, match=r"file is damaged.*operands of a key term"):
        attnfast.load(path).generate(as_arrays(model.inputs(2, 5)), **SEARCH)


@pytest.mark.parametrize("text", ["1 // (s1 - 3)", "9**9**9", "(-s1) ** 0.5", "s2", "max()"])
def test_arithmetic_without_a_value_gives_none(text):
    assert expressions.parsed(text)({"s1": 3}) is None
