"""Whole models on a GPU: the fused block, training and the profiler."""

import copy
import json

import pytest
import torch

import attnfast
from attnfast import heuristics
from attnfast.cli import main
from attnfast.rnnsearch import ModelConfig, RNNsearch, TrainingConfig, train
from benchmarks import plain_steps
from tests.cuda_mock.decoders import Loop
from tests.integrations import decoders, models
from tests.rnnsearch import toy

pytestmark = pytest.mark.usefixtures("any_gpu")


@pytest.mark.parametrize(
    ("make", "large"),
    [
        (lambda: decoders.Captioner(batch=6, channels=256, words=50, steps=6), True),
        (lambda: decoders.Summariser(batch=4, words=50, steps=6), True),
        (lambda: decoders.Tutorial(batch=8, keys=40, width=512, steps=6), True),
        (lambda: decoders.Tutorial(batch=2, keys=10, width=16, steps=6), False),
    ],
    ids=["captioner", "summariser", "tutorial", "small tutorial"],
)
def test_the_fused_block(gpu, request, monkeypatch, make, large):
    gpu.need(large=large)
    if not large:
        request.getfixturevalue("small_problems_count")
    monkeypatch.setattr(heuristics, "SMALLEST_WORK_ON_A_GPU", 0)
    with torch.device(gpu.device):
        case = models.Case(make(), "", lambda x: x(), lambda x: x())
    for run in (models.trained, models.searched):
        expected = [x.clone() for x in run(case, case.model)]
        with attnfast.fused(case.model) as report:
            models.assert_same(run(case, case.model), expected, tolerance=1e-3)
        assert " scores" in str(report)


@torch.no_grad()
def test_a_graph_never_reuses_a_stale_projection(gpu):
    gpu.need(large=True)
    model = Loop(plain_steps.Slanext()).to(gpu.device)
    inputs = gpu.randn(8, 256, 512), gpu.tensor(torch.randint(50, (9, 8)))
    with attnfast.fused(model) as report:
        for edited in (inputs[0], inputs[0][7, 255], model.decoder.of_keys.weight):
            edited.data.neg_()
            with attnfast.use_backend("reference"):
                expected = model(*inputs)
            torch.testing.assert_close(model(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert "hoisted" in str(report) and "one graph" in str(report)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_training_learns(gpu, tmp_path, precision):
    gpu.need(large=gpu.backend == "triton")  # its interpreter would take minutes
    settings = TrainingConfig(epochs=3, batch_tokens=150, precision=precision)
    pairs = toy.pairs(40 if gpu.slow else 200)
    history = train(pairs, tmp_path / "m", model=toy.TINY, settings=settings, device="cuda")
    assert history.training_loss[-1] < history.training_loss[0]


def test_small_gradients_reach_the_encoder_under_bfloat16(gpu):
    model = RNNsearch(ModelConfig(20, 20, 16, 16, 16, dropout=0.0)).to(gpu.device)
    source, target = torch.randint(4, 20, (2, 3, 6), device=gpu.device)

    def gradient(model, casts):
        with torch.autocast("cuda", torch.bfloat16, casts):
            (1e-12 * model(source, target).float().square().sum()).backward()
        return 1e12 * model.encoder.weight_ih_l0.grad

    expected = gradient(copy.deepcopy(model), False)
    assert (gradient(model, True) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("graph", [[], ["--cuda-graph"]])
def test_the_profile_command(gpu, tmp_path, brief_profiles, graph):
    options = ["--device", "cuda", "--backends", gpu.backend, "--json", str(tmp_path / "p.json")]
    options += ["--lengths", "5", "--steps", "3", "--batch", "1", "--trace", str(tmp_path / "t")]
    assert main(["profile", str(toy.FORMAT_1), *options, *graph]) == 0
    (run,) = json.loads((tmp_path / "p.json").read_text())["runs"]
    assert {"attention: attend", "decoder: cell", "CUDA graphs"} <= run["fused_parts"].keys()
    assert 0 < run["fused_busy_ms"] <= run["fused_ms"] and run["fused_launches"] > 3
    assert "attend" in gpu.kernels_run
