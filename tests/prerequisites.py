"""What a test does without a tool or a library. Nothing here imports attnfast."""

import os

import pytest


def missing(reason):
    """Skip for want of something that CI installs, so that there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
