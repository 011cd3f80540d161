"""`patch` is the fused block for good. tests/fused has all that the two share."""

import copy
import gc
import io
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import attnfast
from tests.integrations import decoders, models
from tests.integrations.hosts import host
from tests.integrations.models import assert_same, searched, trained
from tests.layers.test_like_torch import through_older_onnx
from tests.pytorch.common import needs_jit

pytestmark = pytest.mark.filterwarnings(
    "ignore:Reached max decoder steps", "error::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(autouse=True)
def _no_patch_outlives_its_models():
    forward = nn.Linear.forward
    yield
    gc.collect()
    assert nn.Linear.forward is forward


def patched_copy(model):
    model = copy.deepcopy(model)
    attnfast.patch(model)
    return model


def tutorial():
    return decoders.Tutorial(batch=2, words=50, steps=6)


@torch.no_grad()
def is_served(model, expected, cpu):
    cpu.calls[:] = [("asked", None, None)]
    assert_same(model.search(), expected)
    return "program" in cpu.kernels_run


def test_it_holds_until_unpatch_and_for_this_model_only(cpu):
    model, other = tutorial(), tutorial()
    expected, before = model.search(), [set(vars(x)) for x in model.modules()]
    names = ["", "of_state", "of_keys", "score", "embed", "gru", "output"]
    assert attnfast.patch(model) == attnfast.patch(model) == names
    with attnfast.fused(model):
        pass
    assert is_served(model, expected, cpu) and not is_served(other, other.search(), cpu)
    assert (
        type(model) is decoders.Tutorial and model.state_dict().keys() == other.state_dict().keys()
    )
    assert attnfast.unpatch(model) == names and attnfast.unpatch(model) == []
    assert not is_served(model, expected, cpu)
    assert [set(vars(x)) for x in model.modules()] == before


def test_it_holds_in_every_thread(cpu):
    model, inputs = decoders.ImageAttention(16, 8, 128), torch.randn(4, 3, 90, 16)

    @torch.no_grad()
    def decode(image):
        state = image[:, 0, :8].clone()
        for _ in range(50):
            state = model(image, state)[0][:, :8].clone()
        return state

    expected = list(map(decode, inputs))
    attnfast.patch(model)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(decode, inputs)), expected)
        cpu.calls.clear()
        torch.testing.assert_close(list(pool.map(decode, inputs)), expected)
    # Each image's keys are projected once, unless its thread still has them from the first round.
    assert 4 * 50 <= len([call for call in cpu.calls if call[0] == "program"]) <= 4 * (1 + 50)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    """As DataParallel makes one."""
    twin = copy.copy(model)
    twin._parameters, twin._modules = copy.deepcopy((model._parameters, model._modules))
    return twin


def test_a_copy_is_patched_and_has_its_own_parameters(cpu):
    for duplicate in (copy.deepcopy, saved_and_loaded, replica):
        model = tutorial()
        expected = model.search()
        attnfast.patch(model)
        twin = duplicate(model)
        for parameter in model.parameters():
            parameter.data.zero_()
        attnfast.unpatch(model)
        assert is_served(twin, expected, cpu)


@pytest.mark.slow
def test_a_pickle_is_served_in_another_process(tmp_path):
    torch.save(patched_copy(tutorial()), tmp_path / "model.pt")
    script = (
        "import logging, sys, torch; logging.basicConfig(level='INFO');"
        "torch.no_grad()(torch.load(sys.argv[1], weights_only=False).search)()"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0 and "captured Tutorial.forward_step" in run.stderr


def test_training_is_unchanged_over_several_updates(cpu):
    case = models.speechbrain("location", frames=90, width=256, steps=6)
    ours = patched_copy(case.model)
    for _ in range(3):
        assert_same(trained(case, ours), trained(case, case.model), tolerance=1e-4)
        torch.optim.SGD(case.model.parameters(), 0.01).step()
        ours.load_state_dict(case.model.state_dict())
    assert "scores_backward" in cpu.kernels_run
    layer, original = (model.get_submodule(case.layer) for model in (ours, case.model))
    names = [name for name, value in vars(original).items() if isinstance(value, torch.Tensor)]
    assert_same(*([vars(x)[name].detach() for name in names] for x in (layer, original)))


@needs_jit
def test_torchscript_gets_the_models_own_code():
    case = models.tacotron2()
    ours = patched_copy(case.model)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(ours)
    assert_same(searched(case, scripted), searched(case, case.model))


def test_a_symbolic_trace_and_an_export_get_it_too():
    model, given = decoders.ImageAttention(16, 8, 8), (torch.randn(3, 9, 16), torch.randn(3, 8))
    expected = model(*given)
    attnfast.patch(model)
    for _ in range(2):
        traced = torch.fx.symbolic_trace(model, {"keys": None})
        torch.testing.assert_close(traced(*given, None), expected)
        torch.testing.assert_close(torch.export.export(model, given).module()(*given), expected)
    attnfast.unpatch(model)


@torch.no_grad()
def test_a_finished_batch_is_not_kept_alive(cpu):
    model = patched_copy(tutorial())
    model.search()
    model.encoded = nn.Parameter(torch.randn(2, 10, 128))
    gc.disable()
    try:
        seen = weakref.ref(model.encoded)
        model.search()
        del model.encoded
        assert seen() is None
    finally:
        gc.enable()


def test_a_model_without_weights_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer to serve in this Sequential"):
        assert attnfast.patch(nn.Sequential(nn.Tanh())) == []


@pytest.mark.parametrize("function", [attnfast.patch, attnfast.unpatch])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        function({})


def test_patching_imports_no_host_and_no_compiler():
    script = (
        "import sys, torch, attnfast; attnfast.patch(torch.nn.Linear(1, 1));"
        "print(*{'torchaudio', 'speechbrain', 'joeynmt', 'torch._dynamo'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == ""


@needs_jit
@pytest.mark.filterwarnings("ignore")
def test_a_patched_layer_goes_through_the_older_onnx_exporter(tmp_path):
    class TwoSteps(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = host("speechbrain.nnet.attention").LocationAwareAttention(4, 4, 6, 4, 2, 1)

        def forward(self, frames, lengths, state):
            self.layer.reset()
            return self.layer(frames, lengths, self.layer(frames, lengths, state)[0])

    def inputs(frames):
        return torch.randn(2, frames, 4), torch.tensor([frames, 3]), torch.randn(2, 4)

    model, given = TwoSteps().eval(), inputs(9)
    axes = {"frames": [0, 1], "lengths": [0], "state": [0]}
    outputs = through_older_onnx(patched_copy(model), inputs(5), given, axes, tmp_path / "m.onnx")
    assert_same(outputs, model(*given))
