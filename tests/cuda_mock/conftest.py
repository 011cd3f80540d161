import gc

import pytest
import torch

from tests.cuda_mock import machine

collect_ignore_glob = [] if machine.IS_LOADED and not machine.COMPUTES else ["test_*.py"]


@pytest.fixture(autouse=True)
def _nothing_is_left_capturing(captures_at_once):
    with machine.watched(), torch.no_grad():
        yield
    gc.collect()
    with machine.watched() as log:
        torch.nn.functional.dropout(torch.ones(3, device="cuda")).cpu()
    assert len(log.kernels) == 2 and log("wait")
