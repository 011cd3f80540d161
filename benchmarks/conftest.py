import contextlib
from pathlib import Path

import pytest
import torch

import attnfast
from attnfast import heuristics
from attnfast.capture import cache
from attnfast.profiling.machine import device_name
from benchmarks import contenders, ratios, report, turns

ENTRANTS = pytest.StashKey[list[turns.Entrant]]()
# Whoever passes one of these wants to see pytest-benchmark's own tables.
TABLE_OPTIONS = (
    "--benchmark-columns",
    "--benchmark-compare",
    "--benchmark-cprofile",
    "--benchmark-group-by",
    "--benchmark-histogram",
    "--benchmark-name",
    "--benchmark-sort",
    "--benchmark-time-unit",
    "--benchmark-verbose",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tensors live: cpu or cuda")
    parser.addoption("--brief", action="store_true", help="tiny sizes and one round, to rehearse")
    parser.addoption("--medians", type=Path, metavar="FILE", help="saved after each workload")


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


def _workload(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    rest = {name: value for name, value in parameters.items() if name != "contender"}
    return item.nodeid.partition("[")[0], str(rest)


def pytest_collection_modifyitems(items):
    """Bring the contenders of a workload together."""
    first_seen = {}
    items.sort(key=lambda item: first_seen.setdefault(_workload(item), len(first_seen)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    """A workload is timed once its last contender has entered."""
    if nextitem is None or _workload(nextitem) != _workload(item):
        entrants, item.config.stash[ENTRANTS] = item.config.stash.get(ENTRANTS, []), []
        for _ in range(max((x.passes for x in entrants), default=0)):
            turns.take_turns(entrants)
        torch.compiler.reset()  # or new shapes would hit the recompilation limit
        if path := item.config.getoption("--medians", None):
            _save_medians(item.config, path)


def _timed(config):
    return [b for b in config._benchmarksession.benchmarks if b and not b.has_error]


def _save_medians(config, path):
    """As --benchmark-json does, but that saves nothing of a run which is stopped."""
    machine = {}
    pytest_benchmark_update_machine_info(config, machine)
    timed = [x.as_dict(include_data=False) for x in _timed(config)]
    report.write({"machine_info": machine, "benchmarks": timed}, path)


@pytest.fixture(scope="session")
def brief(request):
    return request.config.getoption("--brief", False)


@pytest.fixture(scope="session")
def device(request):
    torch.backends.cudnn.allow_tf32 = False  # or outputs would not compare
    return _device(request.config)


@pytest.fixture
def captures_at_once(monkeypatch, contender):
    """`generate` is timed as it runs in a long job, whose steps have been captured."""
    if contender.startswith("fused"):
        cache._of_code.clear()  # or the wait for a capture would grow from workload to workload
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_FIRST_CAPTURE", 1)
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_CAPTURE", 1)


@pytest.fixture
def enter(request, benchmark, contender, device, brief):
    """enter(name, run): have run(), which is warm and checked, timed beside its rivals."""

    def enter(name, start, passes=1):
        grad_enabled = torch.is_grad_enabled()

        def run():
            start()
            if device.type != "cpu":
                torch.accelerator.synchronize()

        @contextlib.contextmanager
        def setting():
            with contenders.setting_of(contender), torch.set_grad_enabled(grad_enabled):
                yield

        benchmark.group = name
        benchmark.extra_info["contender"] = contender
        with setting():
            benchmark.pedantic(run)  # one round; the turns add the others
        if brief or not benchmark.enabled:
            return
        (once,) = benchmark.stats.stats.data
        calls = max(1, int(1e-3 / once))

        def run_round():
            for _ in range(calls):
                run()

        def record(seconds):
            benchmark.stats.update(seconds / calls)

        entrant = turns.Entrant(run_round, once * calls, setting, record, passes)
        request.config.stash.setdefault(ENTRANTS, []).append(entrant)

    return enter


@pytest.fixture
def measure(enter, contender):
    """measure(name, run, expected): check what run() returns against expected(), then enter it."""

    def measure(name, run, expected, tolerance=1e-4):
        with contenders.setting_of(contender):
            results = run()  # compiles, too
        if contender not in contenders.UNCHECKED:
            contenders.check(results, expected(), tolerance)
        del results
        enter(name, run)

    return measure


def _maker(device, cpu):
    """It names the file that the results are published in."""
    if device.type != "cpu":
        return device.type
    return {"GenuineIntel": "Intel", "AuthenticAMD": "AMD"}.get(cpu.get("vendor_id_raw"), "other")


def pytest_benchmark_update_machine_info(config, machine_info):
    device = _device(config)
    machine_info.pop("node", None)
    machine_info["attnfast"] = {
        "version": attnfast.__version__,
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "device": device_name(device),
        "maker": _maker(device, machine_info.get("cpu", {})),
    }


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    session = config._benchmarksession
    asked = any(str(word).startswith(TABLE_OPTIONS) for word in config.invocation_params.args)
    session.quiet |= not (asked or config.get_verbosity() > 0)
    result = yield
    rows = ratios.collect((b.group, b.extra_info, b.stats.median) for b in _timed(config))
    for title, chosen in ratios.by_topic(rows).items():
        terminalreporter.section(title, "-")
        terminalreporter.line(ratios.table(chosen, markdown=False))
    if rows:
        terminalreporter.line(
            '\nTimes are medians; "over" is how many times faster. '
            "-v adds pytest-benchmark's own tables."
        )
    return result
