"""A pytest plugin that prints a failure when it happens, so that a run cut short still shows it."""

import pytest


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        config.pluginmanager.register(FailurePrinter(terminal))


class FailurePrinter:
    def __init__(self, terminal):
        self.terminal = terminal

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
