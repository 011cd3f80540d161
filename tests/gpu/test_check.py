"""`attnfast check` on a GPU."""

import threading

import torch

from attnfast.cli import selftest


def test_no_backward_is_left_to_a_thread_that_could_abort_the_exit(gpu):
    threads, case = [], selftest.CASES[0]

    def watched(**inputs):
        if inputs["query"].requires_grad:
            inputs["query"].register_hook(lambda _: threads.append(threading.current_thread()))
        return case.function(**inputs)

    watching = case._replace(function=watched)
    assert selftest.faults(watching, gpu.backend, torch.device(gpu.device), torch.float32) == []
    assert threads == [threading.current_thread()] * 3  # the kernels, and the reference twice
    assert "attend_backward" in gpu.kernels_run
