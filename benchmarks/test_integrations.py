"""Other libraries' models before and after `patch`, and d2l's layer under both compile backends."""

import copy
import functools

import pytest
import torch

import attnfast
from tests.integrations import models
from tests.integrations.hosts import host

SPEECHBRAIN = {"batch": 8, "frames": 300, "width": 1024, "values": 512}
MODELS = {
    # The gain depends on the width of the decoder's GRU, which patching leaves as it is.
    **{
        f"SpeechBrain content decoder, GRU {hidden}": functools.partial(
            models.speechbrain, "content", steps=30, hidden=hidden, **SPEECHBRAIN
        )
        for hidden in (256, 512, 1024)
    },
    "SpeechBrain location decoder, GRU 256": functools.partial(
        models.speechbrain, "location", steps=10, hidden=256, **SPEECHBRAIN
    ),
    "Tacotron2": functools.partial(models.tacotron2, batch=4, letters=120, steps=20, sizes={}),
    "JoeyNMT": functools.partial(
        models.joeynmt, batch=8, length=50, steps=15, hidden=512, words=4000
    ),
}
WORKLOADS = [(name, "training") for name in MODELS] + [
    ("Tacotron2", "search"),
    ("JoeyNMT", "search"),
]

pytestmark = pytest.mark.filterwarnings("ignore:Reached max decoder steps")


@pytest.fixture(scope="module", params=WORKLOADS, ids=" ".join)
def workload(request, device):
    name, task = request.param
    torch.manual_seed(0)
    with device:
        case = MODELS[name]()
    patched = copy.deepcopy(case.model)
    assert attnfast.patch(patched) == [case.layer]
    run = models.trained if task == "training" else models.searched
    models.assert_same(run(case, patched), run(case, case.model), tolerance=1e-4)
    contenders = {"fused": patched, "eager": case.model}
    return f"{name}, {task}", lambda contender: run(case, contenders[contender])


@pytest.mark.parametrize("contender", ["fused", "eager"])
def test_patched_model(enter, workload, contender):
    name, run = workload
    enter(name, lambda: run(contender))


@pytest.mark.parametrize("contender", ["fused", "compile"])
def test_d2l_layer(enter, caplog, contender, device):
    torch.manual_seed(0)
    layer = host("d2l.torch").AdditiveAttention(256, dropout=0.0).to(device)
    inputs = [torch.randn(8, 128, 256, device=device, requires_grad=True) for _ in range(3)]
    lengths, seed = models.ragged(8, 128).to(device), torch.randn(8, 128, 256, device=device)

    def forward_and_backward(model):
        context = model(*inputs, lengths)
        return [context, *torch.autograd.grad(context, [*inputs, *layer.parameters()], seed)]

    expected = forward_and_backward(layer)
    compiled = torch.compile(layer, backend="attnfast" if contender == "fused" else "inductor")
    with caplog.at_level("INFO", "attnfast"):
        models.assert_same(forward_and_backward(compiled), expected, tolerance=1e-4)
    assert ("fused tanh scores" in caplog.text) == (contender == "fused")
    enter("d2l AdditiveAttention, forward + backward", lambda: forward_and_backward(compiled))
