import logging

import pytest


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """With pytest's handlers on this logger, torch.compile would write out every graph it makes."""
    trace = logging.getLogger("torch.__trace")
    handlers, trace.handlers = trace.handlers, []
    try:
        return (yield)
    finally:
        trace.handlers = handlers
