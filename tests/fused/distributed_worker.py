"""Run by torchrun: the gradients of a wrapped decoder are the same inside a block."""

import contextlib

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import attnfast
from attnfast import heuristics
from attnfast.core.deferred import weights as deferred_weights
from tests.fused.common import let_small_problems_count, loss_of
from tests.pytorch.common import agree_and_exit
from tests.spellings import Decoder, Spelling


def shard(model, *parts):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for part in (*parts, model):
        fully_shard(part, mesh=mesh)
    return model


WRAPPERS = [
    lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    shard,
    lambda model: shard(model, model.attention),
    lambda model: shard(model, model.attention.of_query, model.cell),
]


def train(wrap, block):
    model = Decoder(Spelling(term="coverage"))
    scale = 1 + distributed.get_rank()
    model.interfere = lambda _, place, x: x * scale if place == "state" else x
    model, seen = wrap(model), []
    # A longer step magnifies eager's own rounding past the tolerance, on some CPUs.
    optimiser = torch.optim.SGD(model.parameters(), 0.001)
    with block(model) as report:
        for accumulates in (True, False, False):
            loss_of(model()).backward()
            seen += [x.grad.clone() for x in model.parameters() if x.grad is not None]
            if not accumulates:
                optimiser.step()
                optimiser.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in seen], str(report)


if __name__ == "__main__":
    let_small_problems_count(setattr)
    deferred_weights.pays, heuristics.SMALLEST_WEIGHT = lambda *_: True, 0
    distributed.init_process_group("gloo")
    for wrapper in WRAPPERS:
        actual, report = train(wrapper, attnfast.fused)
        expected, _ = train(wrapper, contextlib.nullcontext)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert "of its weight" in report, report
        # No capture can hold the hooks of a layer that is sharded on its own.
        assert "tanh scores" in report or wrapper is WRAPPERS[-1], report
    agree_and_exit()
