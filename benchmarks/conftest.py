import platform
import time

import pytest
import torch

import attnfast
from benchmarks import contenders, ratios

SECONDS_EACH = 0.6


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tensors live: cpu or cuda")


def _device(config):
    return torch.device(config.getoption("--device", "cpu"))


def pytest_configure(config):
    config.addinivalue_line("markers", "against(*peers): the contenders beside the fused ones")
    # A warning would mean that the reference is being timed under the name of the kernels.
    config.addinivalue_line("filterwarnings", "error:attnfast is running its slow")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("against"):
        names = [*contenders.fused_names(_device(metafunc.config)), *marker.args]
        metafunc.parametrize("contender", names)


def pytest_collection_modifyitems(items):
    """Run the contenders of a workload one after another, so that drift hits them alike."""
    first_seen = {}

    def workload(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        rest = {name: value for name, value in parameters.items() if name != "contender"}
        return first_seen.setdefault((item.path, item.originalname, str(rest)), len(first_seen))

    items.sort(key=workload)


@pytest.fixture
def device(request):
    return _device(request.config)


@pytest.fixture
def measure(benchmark, contender, device):
    """measure(name, run, expected): check what run() returns against expected(), then time it."""

    def measure(name, run, expected):
        def finished():
            result = run()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            return result

        found = finished()  # compiles, too
        if contender not in contenders.LIMITS:
            _check(found, expected())
        del found
        start = time.perf_counter()
        finished()
        once = time.perf_counter() - start
        iterations = max(1, int(1e-3 / once))
        rounds = max(3, int(SECONDS_EACH / (once * iterations)))
        benchmark.group = name
        benchmark.extra_info["contender"] = contender
        benchmark.pedantic(
            finished, rounds=rounds, iterations=iterations, warmup_rounds=rounds // 10
        )

    with contenders.backend_of(contender):
        yield measure


def _check(found, expected):
    for result, wanted in zip(found, expected, strict=True):
        tolerance = 1e-4 if result.dtype == torch.float32 else 5e-2
        assert (result.float() - wanted).norm() <= tolerance * wanted.norm()


def pytest_benchmark_update_machine_info(config, machine_info):
    device = _device(config)
    machine_info.pop("node", None)
    machine_info["attnfast"] = {
        "version": attnfast.__version__,
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else machine_info["cpu"].get("brand_raw", platform.machine()),
    }


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    timed = [b for b in config._benchmarksession.benchmarks if b and not b.has_error]
    rows = ratios.collect((b.group, b.extra_info, b.stats.median) for b in timed)
    if rows:
        terminalreporter.section("median times, and how many times faster the fused kernels are")
        terminalreporter.line(ratios.table(rows))
