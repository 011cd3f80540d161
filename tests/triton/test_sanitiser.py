"""The interpreter target's checks catch planted faults, and pass the same code without them."""

import pytest
import torch

from attnfast.backends.base import Problem
from tests.targets.triton import Interpreted, require_triton
from tests.triton import worker


@pytest.fixture(autouse=True)
def _triton():
    require_triton()


def launch(*arguments):
    worker.call("tests.triton.planted", "launch", *arguments)


@pytest.mark.parametrize(("loads", "stores", "access"), [(10, 9, "load"), (9, 10, "store")])
def test_an_overrun_by_one_element(loads, stores, access):
    # Slices, so that the overrun stays inside an allocation.
    source, destination = torch.zeros(16)[:9], torch.zeros(16)[:9]
    launch("copy", 1, source, destination, 9, 9)
    with pytest.raises(worker.WorkerError, match=f"{access} out of bounds"):
        launch("copy", 1, source, destination, loads, stores)


def test_a_load_from_the_gap_between_rows():
    source = torch.zeros(2, 8)[:, :5]
    launch("copy", 1, source, torch.zeros(16), 5, 16)
    with pytest.raises(worker.WorkerError, match="load out of bounds"):
        launch("copy", 1, source, torch.zeros(16), 6, 16)


@pytest.mark.parametrize("queries", [2, 17])
def test_an_overrun_in_the_real_kernels(queries):
    problem = Problem(1, queries, 6, 8, 0, torch.float32, "tanh", 0.0)
    tensors = {
        "query": torch.zeros(1, queries, 8),
        "key": torch.zeros(1, 6, 8)[:, :5],
        "score_vector": torch.zeros(1, 8),
        "scores": torch.zeros(1, queries, 6),
    }
    with pytest.raises(worker.WorkerError, match="load out of bounds"):
        Interpreted(programs=1).run("scores", problem, tensors)


def test_a_scalar_comparison_as_a_mask():
    launch("fill_if", 1, torch.zeros(16), 2, True)
    with pytest.raises(worker.WorkerError, match="mask of integers"):
        launch("fill_if", 1, torch.zeros(16), 2, False)


def test_a_missing_barrier():
    launch("reverse_twice", 1, torch.zeros(32), True)
    with pytest.raises(worker.WorkerError, match="no barrier"):
        launch("reverse_twice", 1, torch.zeros(32), False)


@pytest.mark.parametrize(
    ("read_step", "write_step", "other_access"),
    [(2, 0, "stored"), (-1, 2, "stored"), (2, 1, "loaded")],
)
def test_a_race_between_programs(read_step, write_step, other_access):
    launch("shift", 2, torch.zeros(4), 2, 2)
    with pytest.raises(worker.WorkerError, match=f"another program {other_access}"):
        launch("shift", 2, torch.zeros(4), read_step, write_step)
