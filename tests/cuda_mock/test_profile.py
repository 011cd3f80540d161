"""A profile's columns for a GPU, against the mock's log and its made-up times."""

import re

import pytest
import torch

import attnfast
from attnfast.profiling.contender import Contender
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import log_of
from tests.profiling import decoders
from tests.profiling.decoders import STEPS, Decoder, Model, Sleep, line_of, measured, slowest

pytestmark = pytest.mark.usefixtures("brief_profiles", "small_problems_count")
GPU = torch.device("cuda", 0)
CELL = f"decoder.cell: cell ({line_of(Decoder.step, 'self.cell')})"


@pytest.mark.parametrize("make_run", [decoders.decoding, decoders.generating, decoders.training])
def test_launches_waits_and_busy_time_are_those_of_the_log(make_run):
    model = Model().cuda()
    run = torch.enable_grad()(make_run(model))
    with machine.work_taking(microseconds=0.5):
        result = measured(model, run)
    for mode in ("eager", "fused"):
        again = Contender(run, model, GPU, mode == "fused").result
        _, log = again(), log_of(again)
        alone = len(log.kernels) + len(log("upload")) + len(log("download"))
        in_graphs = sum(int(line[0]) for line in log("replay"))
        assert result[f"{mode}_launches"] == alone + len(log("replay"))
        assert result[f"{mode}_waits"] == len(log("wait"))
        assert result[f"{mode}_busy_ms"] == pytest.approx(0.5e-3 * (alone + in_graphs), rel=0.02)
        assert bool(in_graphs) == (mode == "fused" and make_run is not decoders.training)
        assert sum(result[f"{mode}_parts"].values()) == pytest.approx(result[f"{mode}_ms"])
        assert result[f"{mode}_peak_bytes"] > 0
    assert (CELL in result["fused_parts"]) == (make_run is not decoders.training)
    assert ("decoder.cell, backward" in result["eager_parts"]) == (make_run is decoders.training)


class Launching(torch.nn.Module):
    def forward(self, x):
        for _ in range(20):
            x = x.sin()
        return x


@pytest.mark.parametrize("make_run", [decoders.decoding, decoders.generating])
def test_a_busy_device_is_the_limit_and_its_time_goes_to_the_operations_in_a_graph(make_run):
    model = Model(Launching()).cuda()
    with machine.work_taking(microseconds=200):
        profile = attnfast.profile(model, make_run(model))
    (result,) = profile.to_dict()["runs"]
    assert re.search(r"%\) +[\d,]+ +\d+ +device .*%\) +[\d,]+ +\d+ +device", str(profile))
    assert slowest(result["eager_parts"]) == "decoder.extras.0"
    planted = f"decoder.extras.0: sin ({line_of(Launching.forward, 'sin')})"
    assert slowest(result["fused_parts"]) == planted
    assert result["fused_work"][CELL]["multiply_adds"] > 0


def test_a_slow_host_is_the_limit_and_its_module_is_named():
    model = Model(Sleep()).cuda()
    profile = attnfast.profile(model, decoders.decoding(model))
    (result,) = profile.to_dict()["runs"]
    assert slowest(result["eager_parts"]) == slowest(result["fused_parts"]) == "decoder.extras.0"
    assert str(profile).count(" host") == 2


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool])
def test_a_wait_in_the_loop_is_named_with_its_line(read, monkeypatch):
    # Any idle time will do, since its share of so short a run depends on the machine's load.
    monkeypatch.setattr("attnfast.profiling.advice._LEAST_SHARE", 1e-9)
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device=GPU)

    def run():
        state = x
        for _ in range(STEPS):
            state = state * layer.bias
            read(state.sum())

    result = attnfast.profile(layer, run).to_dict()
    (advice,) = result["advice"]
    assert advice.startswith(
        f"{line_of(run, 'read(')}: the host waits for the device {STEPS} times"
    )
    assert result["runs"][0]["fused_waits"] == STEPS and not torch.cuda.get_sync_debug_mode()


def test_the_devices_random_state_is_kept_and_a_cpus_profile_hides_no_later_launch():
    attnfast.profile(torch.nn.Identity(), int)
    layer, before = torch.nn.Linear(4, 4).cuda(), torch.cuda.get_rng_state()
    assert measured(layer, lambda: torch.rand(4, device=GPU))["eager_launches"] == 1
    assert torch.equal(torch.cuda.get_rng_state(), before)
