"""Searches with and without the engine."""

import contextlib
import weakref
from unittest import mock

import torch

import attnfast
from attnfast.capture import cache
from tests.decoding.toy import END, START, assert_same

LONG = {"beam": 3, "n_best": 2, "min_length": 9, "max_length": 9}


def search(step, state, output, **options):
    return attnfast.generate(step, state, output, start=START, end=END, **LONG | options)


@contextlib.contextmanager
def as_written():
    with (
        mock.patch.object(cache, "_of_code", weakref.WeakKeyDictionary()),
        mock.patch.object(cache.Captures, "is_due", False),
    ):
        yield


def native_steps(target):
    """The most that one native loop has made since this was last asked, or 1 if torch helped."""
    made = [steps for kernel, _, steps in target.calls if kernel == "loop"]
    target.calls[:] = [("asked", None, None)]
    return max(made, default=0)


def check_search(step, state, output, **options):
    """Both draw the same random numbers."""
    with as_written(), torch.random.fork_rng():
        expected = search(step, state, output, **options)
    actual = search(step, state, output, **options)
    assert_same(actual, expected)
    return actual


def program_of(step):
    return cache.captures_of(step).kept[0].program


def kinds(operations):
    return [operation.kind for operation in operations]
