import copy
import functools
import gc
import io
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import attnfast
from tests.integrations import models
from tests.integrations.hosts import host
from tests.integrations.models import assert_same, searched, trained
from tests.layers.test_like_torch import through_older_onnx
from tests.pytorch.common import needs_jit

CASES = {
    "tacotron2": models.tacotron2,
    "speechbrain-content": functools.partial(models.speechbrain, "content"),
    "speechbrain-location": functools.partial(models.speechbrain, "location"),
    "joeynmt": models.joeynmt,
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:Reached max decoder steps", "error::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def patched_copy(model):
    model = copy.deepcopy(model)
    attnfast.patch(model)
    return model


def kernels(cpu):
    return [kernel for kernel, _, _ in cpu.calls]


def test_training_is_unchanged_over_several_updates(case, cpu):
    ours = copy.deepcopy(case.model)
    assert attnfast.patch(ours) == [case.layer]
    for _ in range(3):
        assert_same(trained(case, ours), trained(case, case.model))
        torch.optim.SGD(case.model.parameters(), 0.01).step()
        ours.load_state_dict(case.model.state_dict())
    assert "attend_backward" in kernels(cpu)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_hosts_own_search_is_unchanged(case, cpu, mode):
    ours = patched_copy(case.model)
    with mode():
        assert_same(searched(case, ours), searched(case, case.model))


@pytest.mark.parametrize("name", ["speechbrain-content", "joeynmt"])
def test_a_training_loop_prepares_its_keys_once(name, cpu):
    case = CASES[name]()
    trained(case, patched_copy(case.model))
    assert kernels(cpu).count("cache_keys") == kernels(cpu).count("scores_backward") == 1
    assert kernels(cpu).count("attend") >= 5


@pytest.mark.parametrize("name", ["tacotron2", "speechbrain-location"])
def test_location_terms_are_neither_built_nor_cached(name, cpu):
    case = CASES[name]()
    trained(case, patched_copy(case.model))
    assert set(kernels(cpu)) == {"attend", "attend_backward"}
    assert all("key_projection" in x and "key_bias" not in x for _, _, x in cpu.calls)


def test_autocast_is_as_accurate_as_the_host(case, cpu):
    ours, exact = patched_copy(case.model), copy.deepcopy(case.model)

    def weights(model, autocast):
        torch.manual_seed(1)
        # oneDNN has no bfloat16 LSTM on every processor.
        with (
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.autocast("cpu", enabled=autocast),
        ):
            loss, _, actual = case.train(model)
        loss.backward()
        assert all(p.grad.dtype == torch.float32 for p in model.parameters())
        return actual.float()

    truth = weights(exact, False)
    error, own_error = ((weights(m, True) - truth).norm() for m in (ours, case.model))
    assert error <= 3 * own_error


def test_what_the_host_can_see_stays_as_it_was(case, cpu):
    ours = copy.deepcopy(case.model)
    parameters = list(ours.parameters())
    attnfast.patch(ours)
    layer, original = (model.get_submodule(case.layer) for model in (ours, case.model))
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    assert list(ours.state_dict()) == list(case.model.state_dict())
    assert isinstance(layer, type(original))
    assert repr(ours) == repr(case.model)
    trained(case, ours), trained(case, case.model)
    assert vars(layer).keys() == vars(original).keys()
    names = [name for name, value in vars(original).items() if isinstance(value, torch.Tensor)]
    assert_same(*([vars(x)[name].detach() for name in names] for x in (layer, original)))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_parameters(case, cpu, duplicate):
    ours = patched_copy(case.model)
    searched(case, ours)
    twin = duplicate(ours)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    cpu.calls.clear()
    assert_same(trained(case, twin), trained(case, case.model))


def test_unpatch_restores_the_class(case, cpu):
    ours = patched_copy(case.model)
    assert attnfast.patch(ours) == [case.layer]
    trained(case, ours)
    assert attnfast.unpatch(ours) == [case.layer]
    assert attnfast.unpatch(ours) == []
    assert type(ours.get_submodule(case.layer)) is type(case.model.get_submodule(case.layer))
    calls = len(cpu.calls)
    assert_same(trained(case, ours), trained(case, case.model), tolerance=0)
    assert len(cpu.calls) == calls


def test_float64_runs_the_hosts_forward():
    case = CASES["speechbrain-content"]()
    ours = patched_copy(case.model.double())
    torch.set_default_dtype(torch.float64)
    try:
        actual, expected = trained(case, ours), trained(case, case.model)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_jit
def test_torchscript_gets_the_hosts_layer():
    case = models.tacotron2()
    ours = patched_copy(case.model)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(ours)
    assert_same(searched(case, scripted), searched(case, case.model))
    assert attnfast.unpatch(ours) == []


def test_a_finished_batch_is_not_kept_alive(cpu):
    case = models.tacotron2()
    ours, seen = patched_copy(case.model), []
    ours.encoder.register_forward_hook(lambda _, inputs, output: seen.append(weakref.ref(output)))
    gc.disable()
    try:
        searched(case, ours)
        cpu.calls[:] = kernels(cpu)
        assert seen[0]() is None
    finally:
        gc.enable()


@pytest.fixture
def layer():
    return host("speechbrain.nnet.attention").ContentBasedAttention(6, 5, 8, 4, scaling=2.0)


def step_inputs():
    return torch.randn(2, 7, 6), torch.tensor([7, 4]), torch.randn(2, 5)


EDITS = {
    "values": lambda layer, values: values.mul_(2),
    "keys": lambda layer, values: layer.precomputed_enc_h.mul_(2),
    "new keys": lambda layer, values: setattr(layer, "precomputed_enc_h", layer.mlp_enc(-values)),
    "mask": lambda layer, values: layer.mask[:, 0].zero_(),
    "new mask": lambda layer, values: setattr(layer, "mask", layer.mask.flip(0)),
    "weight": lambda layer, values: layer.mlp_attn.weight.mul_(-3),
    "weight's data": lambda layer, values: setattr(layer.mlp_attn.weight, "data", torch.ones(1, 8)),
    "scaling": lambda layer, values: setattr(layer, "scaling", 0.25),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_is_seen(layer, cpu, edit, mode):
    def run(layer):
        torch.manual_seed(1)
        with mode():
            inputs = step_inputs()
            layer(*inputs)
            EDITS[edit](layer, inputs[0])
            return layer(*inputs)

    assert_same(run(patched_copy(layer)), run(layer))


def checkpointed(layer, inputs):
    layer(*inputs)
    loss = sum(checkpoint(layer, *inputs, use_reentrant=False)[0].sum() for _ in range(2))
    loss.backward()


def after_a_step_without_gradients(layer, inputs):
    with torch.no_grad():
        layer(*inputs)
    layer(*inputs)[0].sum().backward()


def a_backward_for_each_step(layer, inputs):
    layer.mlp_enc.requires_grad_(False)
    for _ in range(2):
        layer(*inputs)[0].sum().backward()


def compiled(layer, inputs):
    step = torch.compile(layer, backend="aot_eager", fullgraph=True)
    (step(*inputs)[0].sum() + step(*inputs)[1].square().sum()).backward()


@pytest.mark.parametrize(
    "use", [checkpointed, after_a_step_without_gradients, a_backward_for_each_step, compiled]
)
def test_gradients_are_unchanged(layer, cpu, use):
    ours, inputs = patched_copy(layer), step_inputs()
    use(ours, inputs), use(layer, inputs)
    assert_same(*([p.grad for p in x.parameters() if p.grad is not None] for x in (ours, layer)))


OBSTACLES = {
    "hook": lambda layer: layer.mlp_attn.register_forward_hook(lambda _, x, scores: -scores),
    "pruning": lambda layer: prune.l1_unstructured(layer.mlp_attn, "weight", 0.5),
    "bias": lambda layer: setattr(layer.mlp_attn, "bias", nn.Parameter(torch.ones(1))),
    "wrapped": lambda layer: setattr(layer, "mlp_attn", nn.Sequential(layer.mlp_attn, nn.Tanh())),
    "sigmoid": lambda layer: setattr(layer, "softmax", nn.Sigmoid()),
    "learned scaling": lambda layer: setattr(layer, "scaling", nn.Parameter(torch.tensor(3.0))),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_layer_whose_parts_were_changed_keeps_its_meaning(layer, obstacle):
    ours, inputs = patched_copy(layer), step_inputs()
    OBSTACLES[obstacle](ours), OBSTACLES[obstacle](layer)
    torch.testing.assert_close(ours(*inputs), layer(*inputs), rtol=0, atol=0)
    with pytest.warns(UserWarning) as warned:
        assert attnfast.patch(layer) == []
    assert "left the model (ContentBasedAttention) alone: its " in str(warned[0].message)


def test_a_parametrized_score_layer_is_fused(layer, cpu):
    parametrizations.weight_norm(layer.mlp_attn)
    ours, inputs = patched_copy(layer), step_inputs()
    for model in (ours, layer):
        sum(model(*inputs)[1].square().sum() for _ in range(2)).backward()
    assert_same(*([p.grad for p in x.mlp_attn.parameters()] for x in (ours, layer)))


def test_only_a_subclass_that_overrides_forward_is_left_alone(layer, cpu):
    class Extended(type(layer)):
        pass

    class Overriding(type(layer)):
        def forward(self, enc_states, enc_len, dec_states):
            return super().forward(enc_states, enc_len, -dec_states)

    layer.forward = functools.partial(layer.forward)
    model = nn.ModuleList([Extended(6, 5, 8, 4), Overriding(6, 5, 8, 4), layer])
    with pytest.warns(UserWarning, match="alone: it overrides forward") as warned:
        assert attnfast.patch(model) == ["0"]
    assert len(warned) == 2
    assert isinstance(model[0], Extended)
    assert type(model[1]) is Overriding
    model[0](*step_inputs())


def test_a_host_whose_forward_has_changed_is_left_alone(layer, monkeypatch):
    monkeypatch.setattr(type(layer), "forward", lambda self, enc_states, window: None)
    with pytest.warns(UserWarning) as warned:
        assert attnfast.patch(layer) == []
    assert "forward takes ['enc_states', 'window']" in str(warned[0].message)


def test_no_match_points_to_the_compile_backend():
    with pytest.warns(UserWarning, match=r"with attnfast.fused\(model\)"):
        assert attnfast.patch(nn.Sequential(nn.Linear(2, 2))) == []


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


def test_a_fused_optimiser_step_between_two_calls_is_seen(cpu):
    layer = host("speechbrain.nnet.attention").ContentBasedAttention(6, 5, 8, 4, scaling=2.0)
    ours, inputs = (
        patched_copy(layer),
        (torch.randn(2, 7, 6), torch.tensor([7, 4]), torch.randn(2, 5)),
    )
    for model in (layer, ours):
        model(*inputs)[0].sum().backward()
        torch.optim.SGD(model.mlp_attn.parameters(), 10.0, fused=True).step()
    assert_same(ours(*inputs), layer(*inputs))
