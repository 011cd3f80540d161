import errno
import fcntl
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnfast
from attnfast.rnnsearch import (
    InputError,
    ModelConfig,
    TrainingConfig,
    Translator,
    checkpoints,
    plots,
    read_pairs,
    stopping,
    train,
)
from attnfast.rnnsearch.batching import bucket, encode_pairs
from attnfast.rnnsearch.distributed import Workers
from attnfast.rnnsearch.locking import LOCK, locked
from attnfast.rnnsearch.trainer import Trainer
from attnfast.support import pictures
from attnfast.support.errors import InputWarning
from tests.rnnsearch import toy

PAIRS, VALIDATION = toy.pairs(24), toy.pairs(5, seed=1)
EXAMPLES = [([4, 5, 6, 3], [7, 8, 3]), ([9, 3], [5, 6, 7, 8, 3])]
CPU = Workers(torch.device("cpu"))


@pytest.fixture(autouse=True, scope="module")
def no_drawing():
    """Drawing costs more than these trainings do; the command's tests look at the real plot."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "loss_figure", lambda *losses: losses)
        patch.setattr(pictures, "render", lambda draw, kind: repr(draw()).encode())
        yield


def run(out, pairs=PAIRS, **options):
    defaults = {"validation": VALIDATION, "model": toy.TINY, "settings": toy.BRIEF, "quiet": True}
    return train(pairs, out, **defaults | options)


def fail_at(monkeypatch, owner, name, call, error):
    """Make the `call`th call of a function raise."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, no_drawing):
    out = tmp_path_factory.mktemp("unbroken")
    run(out)
    return out


def test_training_on_the_fused_kernel_learns_to_translate(tmp_path):
    with attnfast.use_backend("cpu"):
        run(
            tmp_path,
            toy.pairs(600),
            model=ModelConfig(100, 100, 16, 24, 16, dropout=0),
            settings=TrainingConfig(epochs=6, batch_tokens=150, learning_rate=0.02),
        )
    sources, targets = zip(*toy.pairs(50, seed=2), strict=True)
    translations = Translator.load(tmp_path).translate(sources)
    assert sum(map(str.__eq__, translations, targets)) >= 45


def test_the_first_50_losses_are_those_of_the_reference():
    translator = Translator.load(toy.FORMAT_1)
    examples, _ = encode_pairs(toy.pairs(600), translator.source, translator.target, 50)
    batches, losses = bucket(examples, 60)[:50], {}
    for backend in ("cpu", "reference"):
        trainer = Trainer(translator.model.config, TrainingConfig(), CPU)
        with attnfast.use_backend(backend):
            losses[backend] = [trainer.update(b, step, 50) for step, b in enumerate(batches)]
    assert len(losses["cpu"]) == 50
    assert losses["cpu"] == pytest.approx(losses["reference"], rel=1e-5)


def test_gradients_are_clipped():
    def norm(clip_norm):
        trainer = Trainer(toy.TINY, TrainingConfig(clip_norm=clip_norm), CPU)
        trainer.update(EXAMPLES, 0, 10)
        return torch.nn.utils.get_total_norm([p.grad for p in trainer.model.parameters()]).item()

    assert norm(0.01) == pytest.approx(0.01, rel=1e-3)
    assert norm(0) > 0.1


@pytest.mark.parametrize("changes", [{}, {"attention": "general", "cell": "lstm", "layers": 2}])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_computes_in_that_type_and_follows_float32(precision, changes):
    dtypes, losses = [], {}
    for name in ("float32", precision):
        trainer = Trainer(
            replace(toy.TINY, dropout=0, **changes), TrainingConfig(precision=name), CPU
        )
        trainer.model.output.register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
        with attnfast.use_backend("cpu"):
            losses[name] = [trainer.update(EXAMPLES, step, 8) for step in range(8)]
    assert dtypes[-1] == getattr(torch, precision)
    assert losses[precision] == pytest.approx(losses["float32"], rel=0.03)
    assert losses[precision][-1] < losses[precision][0]


def test_the_seed_decides_the_result_and_the_callers_generator_is_left_alone(tmp_path, unbroken):
    generator = torch.get_rng_state()
    run(tmp_path, settings=replace(toy.BRIEF, seed=1))
    assert toy.contents(tmp_path)["loss.png"] != toy.contents(unbroken)["loss.png"]
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_best_model_is_kept_and_not_the_last(tmp_path, monkeypatch):
    scripted, biases = [3.0, 1.0, 2.0], []

    def validate(trainer, _):
        biases.append(trainer.model.output.bias.detach().clone())
        return scripted[len(biases) - 1]

    monkeypatch.setattr(Trainer, "validate", validate)
    assert run(tmp_path, settings=replace(toy.BRIEF, epochs=3)).validation_loss == scripted
    kept = Translator.load(tmp_path).model.output.bias
    assert [torch.equal(kept, bias) for bias in biases] == [False, True, False]


@pytest.mark.parametrize(
    "changes", [{}, {"precision": "float16", "teacher_forcing": 0.5}], ids=["plain", "float16"]
)
def test_resuming_within_an_epoch_gives_the_same_bytes(tmp_path, monkeypatch, changes):
    settings = replace(toy.BRIEF, **changes)
    updates = run(tmp_path / "whole", settings=settings).updates
    assert updates >= 6
    fail_at(monkeypatch, Trainer, "update", updates - 1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", settings=settings, save_minutes=0)
    fail_at(monkeypatch, Trainer, "update", 3, AssertionError("did not start from the checkpoint"))
    run(tmp_path / "broken", settings=settings, resume=True)
    assert toy.contents(tmp_path / "broken") == toy.contents(tmp_path / "whole")


@pytest.mark.parametrize("rename", range(1, 10))
def test_a_crash_between_any_two_files_can_be_resumed(tmp_path, monkeypatch, unbroken, rename):
    fail_at(monkeypatch, os, "replace", rename, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    run(tmp_path, resume=True)
    assert toy.contents(tmp_path) == toy.contents(unbroken)


@pytest.mark.parametrize("options", [{"overwrite": True}, {"resume": True}], ids=str)
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, unbroken, options):
    out = shutil.copytree(unbroken, tmp_path / "model")
    fail_at(monkeypatch, os, "fsync", 2, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=r"No space left.*model"):
        run(out, settings=replace(toy.BRIEF, epochs=3), **options)
    assert toy.contents(out) == toy.contents(unbroken)


def test_a_checkpoint_that_was_made_without_zero_width_spaces_resumes_with_them(tmp_path, unbroken):
    pairs = [(source.replace("a", "\u200ba"), target) for source, target in PAIRS]
    longer = replace(toy.BRIEF, epochs=3)
    for name, text in (("dropped", PAIRS), ("kept", pairs)):
        run(shutil.copytree(unbroken, tmp_path / name), pairs=text, settings=longer, resume=True)
    assert toy.contents(tmp_path / "kept") == toy.contents(tmp_path / "dropped")


def test_resuming_can_add_epochs(tmp_path, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "model")
    before = run(out, resume=True).training_loss
    after = run(out, settings=replace(toy.BRIEF, epochs=3), resume=True).training_loss
    assert len(after) == 3
    assert after[:2] == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already holds a model: set resume .* set overwrite "),
        ({"resume": True, "overwrite": True}, "exclude"),
        ({"resume": True, "pairs": PAIRS[1:]}, "other text"),
        ({"resume": True, "validation": None}, "other text"),
        ({"resume": True, "model": replace(toy.TINY, hidden=9)}, "hidden 8, not 9"),
        ({"resume": True, "settings": replace(toy.BRIEF, seed=5)}, "seed 0, not 5"),
        ({"overwrite": True, "pairs": [("", "x")]}, "no pair"),
        ({"overwrite": True, "pairs": ["ab"]}, r"pairs\[0\] must be a \(source, target\) pair"),
        ({"overwrite": True, "validation": []}, "validation text has nothing"),
        ({"overwrite": True, "settings": replace(toy.BRIEF, learning_rate=1e30)}, "diverged"),
    ],
)
def test_a_refused_or_failed_run_changes_nothing(unbroken, options, message):
    before = toy.contents(unbroken)
    with pytest.raises(InputError, match=message):
        run(unbroken, **options)
    assert toy.contents(unbroken) == before


@pytest.mark.parametrize("validation", [VALIDATION, None], ids=["validated", "not validated"])
@pytest.mark.parametrize("rate", [1e4, 1e30, 1e39])
def test_a_last_update_that_diverges_replaces_nothing(unbroken, validation, rate):
    before = toy.contents(unbroken)
    settings = TrainingConfig(epochs=1, batch_tokens=10_000, learning_rate=rate)
    with pytest.raises(InputError, match="diverged at update 1: try a learning_rate below"):
        run(unbroken, settings=settings, validation=validation, overwrite=True)
    assert toy.contents(unbroken) == before


def test_weights_that_diverged_within_an_epoch_replace_nothing(unbroken):
    before = toy.contents(unbroken)
    with pytest.raises(InputError, match="diverged"):
        run(
            unbroken,
            settings=replace(toy.BRIEF, learning_rate=1e30),
            save_minutes=0,
            overwrite=True,
        )
    assert toy.contents(unbroken) == before


def test_resuming_refuses_a_wrong_size_before_it_is_allocated(tmp_path, unbroken):
    config = shutil.copytree(unbroken, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"hidden": 8', '"hidden": 16000000'))
    with pytest.raises(InputError, match="damaged: the model's sizes"):
        run(config.parent, resume=True)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "loss.png"])
def test_another_programs_files_are_not_replaced(tmp_path, name, resume):
    (tmp_path / name).write_bytes(b"precious")
    with pytest.raises(InputError):
        run(tmp_path, resume=resume)
    assert toy.contents(tmp_path) == {name: b"precious"}


def test_overwriting_replaces_the_model_and_spares_other_files(tmp_path, unbroken):
    out = shutil.copytree(toy.FORMAT_1, tmp_path / "model")
    (out / "notes.txt").write_bytes(b"mine")
    run(out, overwrite=True)
    assert toy.contents(out) == toy.contents(unbroken) | {"notes.txt": b"mine"}


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}], ids=str)
@pytest.mark.parametrize("update", [1, 6], ids=["before a checkpoint", "after one"])
def test_a_second_run_on_a_folder_in_use_is_refused(
    tmp_path, monkeypatch, unbroken, options, update
):
    refusals = []

    def second_run():
        with pytest.raises(InputError) as refusal:
            run(tmp_path, pairs=PAIRS[:9], **options)
        refusals.append(refusal)

    toy.during_update(monkeypatch, update, second_run)
    run(tmp_path)
    assert refusals[0].match("another run is training into")
    assert toy.contents(tmp_path) == toy.contents(unbroken)


def test_a_lock_that_is_removed_as_it_is_taken_is_taken_again(tmp_path, monkeypatch):
    flock, paths = fcntl.flock, [tmp_path / LOCK]

    def after_its_holder_left(*arguments):
        if paths:
            paths.pop().unlink()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_its_holder_left)
    with locked(tmp_path), pytest.raises(InputError, match="another run"), locked(tmp_path):
        pass


def test_a_file_system_without_locks_trains_with_a_warning(tmp_path, monkeypatch, unbroken):
    fail_at(monkeypatch, fcntl, "flock", 1, OSError(errno.ENOSYS, "Function not implemented"))
    with pytest.warns(InputWarning, match="cannot be locked"):
        run(tmp_path)
    assert toy.contents(tmp_path) == toy.contents(unbroken)


@pytest.mark.parametrize("update", [1, 4, 5, 8])  # the first and the last of each epoch
@pytest.mark.parametrize(
    ("signals", "error"),
    [
        ([signal.SIGINT], KeyboardInterrupt),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit),
        ([signal.SIGHUP], SystemExit),
    ],
    ids=["Ctrl-C", "SIGTERM twice", "SIGHUP"],
)
def test_a_signal_loses_no_update(tmp_path, monkeypatch, unbroken, signals, error, update):
    toy.signal_during_update(monkeypatch, update, *signals)
    handlers = list(map(signal.getsignal, signals))
    said = f"stopped after {update} updates: saved"
    with pytest.warns(InputWarning, match=said), pytest.raises(error):
        run(tmp_path)
    assert list(map(signal.getsignal, signals)) == handlers
    fail_at(monkeypatch, Trainer, "update", 9 - update, AssertionError("an update was lost"))
    assert run(tmp_path, resume=True).updates == 8
    assert toy.contents(tmp_path) == toy.contents(unbroken)


@pytest.mark.parametrize(("seconds", "is_saved"), [(0.4, True), (0.6, False)])
def test_a_second_ctrl_c_stops_at_once(tmp_path, monkeypatch, recwarn, seconds, is_saved):
    monkeypatch.setattr(stopping, "time", mock.Mock(monotonic=iter([0, seconds]).__next__))
    toy.signal_during_update(monkeypatch, 2, signal.SIGINT, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert bool(toy.contents(tmp_path)) == is_saved


def test_the_callers_own_handler_runs_once_the_checkpoint_is_saved(tmp_path, monkeypatch, unbroken):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(toy.contents(tmp_path)))
    toy.signal_during_update(monkeypatch, 2, signal.SIGTERM)
    try:
        with pytest.warns(InputWarning, match="stopped"):
            run(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(seen) == 1 and "checkpoint.safetensors" in seen[0]
    assert toy.contents(tmp_path) == toy.contents(unbroken)


def test_training_works_outside_the_main_thread(tmp_path, unbroken):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, tmp_path).result().updates == 8


def test_stopping_before_a_model_was_overwritten_keeps_it(unbroken, monkeypatch):
    before = toy.contents(unbroken)
    toy.signal_during_update(monkeypatch, 2, signal.SIGINT)
    with pytest.warns(InputWarning, match="held is kept"), pytest.raises(KeyboardInterrupt):
        run(unbroken, overwrite=True)
    assert toy.contents(unbroken) == before


@pytest.mark.filterwarnings("ignore:stopped after")
@pytest.mark.parametrize("budgets", [(150, 40), (40, 150), (150, 40, 90, 90)], ids=str)
def test_the_size_of_a_batch_may_change_on_resuming(tmp_path, monkeypatch, budgets):
    update, seen, shares = Trainer.update, [], []

    def recorded(trainer, batch, step, steps):
        assert len(batch) * max(len(x) for pair in batch for x in pair) <= budget
        seen.extend(batch), shares.append((step + 1) / steps)
        return update(trainer, batch, step, steps)

    monkeypatch.setattr(Trainer, "update", recorded)
    for budget in budgets[:-1]:
        toy.signal_during_update(monkeypatch, 1, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, settings=replace(toy.BRIEF, batch_tokens=budget), resume=True)
    budget = budgets[-1]
    run(tmp_path, settings=replace(toy.BRIEF, batch_tokens=budget), resume=True)
    translator = Translator.load(tmp_path)
    examples, _ = encode_pairs(PAIRS, translator.source, translator.target, 200)
    assert sorted(seen[: len(examples)]) == sorted(seen[len(examples) :]) == sorted(examples)
    assert min(shares) > 0 and shares[-1] == 1


@pytest.mark.filterwarnings("ignore:stopped after", "ignore:.*header")
def test_a_checkpoint_of_version_0_2_0_resumes_with_its_header_and_its_place(
    tmp_path, monkeypatch, save
):
    as_it_read = [("", ""), ("English", "French"), *PAIRS]
    table = save("".join(f"{source}\t{target}\n" for source, target in as_it_read))
    run(tmp_path / "whole", as_it_read, validation=as_it_read)
    with monkeypatch.context() as old, pytest.raises(KeyboardInterrupt):
        pack = checkpoints.pack
        old.setattr(checkpoints, "pack", lambda *x: (x[2].pop("stages", 0), pack(*x))[1])
        toy.signal_during_update(old, 6, signal.SIGINT)
        run(tmp_path / "old", as_it_read, validation=as_it_read)
    assert b"stages" not in toy.contents(tmp_path / "old")["checkpoint.safetensors"]
    run(tmp_path / "old", read_pairs(table), validation=read_pairs(table), resume=True)
    assert toy.contents(tmp_path / "old") == toy.contents(tmp_path / "whole")


def test_a_picture_never_costs_a_model(tmp_path, monkeypatch, unbroken):
    monkeypatch.setattr(pictures, "render", mock.Mock(side_effect=RuntimeError("no\nlatex")))
    with pytest.warns(InputWarning, match=r"the model is saved, but not .*loss.png: no latex"):
        run(tmp_path)
    assert toy.contents(tmp_path) | {"loss.png": mock.ANY} == toy.contents(unbroken)
