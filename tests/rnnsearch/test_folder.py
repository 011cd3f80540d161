import json
import os
import pickle
import shutil

import pytest
import torch

from attnfast.rnnsearch import InputError, Translator
from attnfast.support.saving import write_file
from tests.rnnsearch import toy

FILES = ["config.json", "source.spm", "target.spm", "model.safetensors"]


def flip_a_bit(contents):
    return contents[:-20] + bytes([contents[-20] ^ 1]) + contents[-19:]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(toy.FORMAT_1, tmp_path / "model")


def test_format_1_loads_without_pickle_and_translates(monkeypatch):
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
    generator = torch.get_rng_state()
    sources, targets = zip(*toy.pairs(30, seed=1), strict=True)
    assert Translator.load(toy.FORMAT_1).translate(sources) == list(targets)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "damage",
    [None, lambda _: b"", lambda old: old[: len(old) // 2], lambda _: b"\xff" * 99, flip_a_bit],
    ids=["missing", "empty", "cut", "garbage", "flipped"],
)
def test_any_damage_gets_a_one_line_message(folder, name, damage):
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(InputError, match=r"damaged|missing|not a model folder") as caught:
        Translator.load(folder)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config | {"format": 2, "model": None}, "format 2.*upgrade attnfast"),
        (lambda config: config | {"format": "1"}, "damaged"),
        (lambda config: {"model_type": "bert"}, "no entry 'format'"),
        (lambda config: [config], "damaged"),
        (lambda config: config | {"model": config["model"] | {"hidden": 7}}, "sizes"),
        (lambda config: config | {"model": config["model"] | {"hidden": -1}}, "damaged: hidden"),
        (lambda config: config | {"model": config["model"] | {"colour": 1}}, "colour"),
    ],
)
def test_a_configuration_that_cannot_be_used_says_why(folder, edit, message):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    with pytest.raises(InputError, match=message):
        Translator.load(folder)


@pytest.mark.parametrize(
    "size", ["source_vocabulary", "target_vocabulary", "embedding", "hidden", "maxout", "layers"]
)
def test_a_wrong_size_is_refused_before_it_is_allocated(folder, size):
    config = json.loads((folder / "config.json").read_text())
    config["model"][size] = 100 if size == "layers" else 6000
    (folder / "config.json").write_text(json.dumps(config))
    devices = set()
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with (
        hook(lambda _, __, parameter: devices.add(parameter.device.type)),
        pytest.raises(InputError, match=r"config\.json is damaged: the model's sizes"),
    ):
        Translator.load(folder)
    assert devices == {"meta"}


def test_the_vocabulary_of_another_model_is_noticed(folder):
    shutil.copy(folder / "source.spm", folder / "target.spm")
    with pytest.raises(InputError, match="other vocabularies"):
        Translator.load(folder)


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_file(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert toy.contents(tmp_path) == {"link": b"new", "real": b"new"}


@pytest.mark.parametrize("mode", ["ab", "wb"])
@pytest.mark.parametrize("linked", [False, True])
def test_an_open_file_is_written_to_where_it_stands(tmp_path, mode, linked):
    with open(tmp_path / "log", mode, buffering=0) as log:
        log.write(b"before ")
        (tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        write_file(tmp_path / "link" if linked else f"/dev/fd/{log.fileno()}", b"new")
        log.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before new after"


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_file(tmp_path / "pipe", b"new")
        assert pipe.read() == b"new"
