import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnfast

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit")


class Decoder(torch.nn.Module):
    """Uses attention in each way: for a whole sentence, then in steps on a memory."""

    def __init__(self):
        super().__init__()
        self.attention = attnfast.AdditiveAttention(4, 4, 8)

    def forward(self, query, keys, lengths):
        context, weights = self.attention(query, keys, key_lengths=lengths)
        memory = self.attention.prepare(keys, key_lengths=lengths)
        state = context[:, 0]
        for _ in range(2):
            state, _ = self.attention(state, memory)
        return state, weights, memory.scores(self.attention.query_proj(state))


def batch(size=2, queries=3, keys=5):
    lengths = torch.arange(size) % keys + 1
    lengths[0] = keys
    return torch.randn(size, queries, 4), torch.randn(size, keys, 4), lengths


def with_gradients(run, model, *inputs):
    outputs = run(*inputs)
    loss = sum(y.float().square().sum() for y in outputs)
    return outputs, torch.autograd.grad(loss, list(model.parameters()))


def on_reference(function, *arguments):
    with attnfast.use_backend("reference"):
        return function(*arguments)


def agree_and_exit():
    """Gloo's threads sometimes abort a process while Python shuts down, so it does not."""
    print("agrees", flush=True)
    torch.distributed.barrier()
    os._exit(0)


def assert_two_processes_agree(worker):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, "-m", worker],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 2
