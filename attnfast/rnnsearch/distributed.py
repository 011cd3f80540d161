"""The processes that train one model: those that torchrun started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnfast.rnnsearch.devices import usable_device


@dataclass(frozen=True)
class Workers:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that reports and saves."""
        return self.rank == 0

    def replicate(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.count > 1 else model

    def total(self, value: Tensor) -> float:
        """Sum one number over all processes."""
        if self.count > 1:
            dist.all_reduce(value)
        return value.item()

    def highest(self, number: int) -> int:
        """The largest of all processes' numbers. Each waits here for the others."""
        if self.count == 1:
            return number
        shared = torch.tensor(number, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)


def is_first_process() -> bool:
    """Whether this process is the one that saved, also once it has left torchrun's group."""
    launched = dist.is_available() and dist.is_torchelastic_launched()
    return not launched or os.environ["RANK"] == "0"


@contextmanager
def join_workers(device: str | torch.device) -> Iterator[Workers]:
    """Join the caller's process group or torchrun's, if there is one."""
    device = usable_device(device)
    grouped = dist.is_available() and dist.is_initialized()
    launched = dist.is_available() and dist.is_torchelastic_launched()
    if not (grouped or launched):
        yield Workers(device)
        return
    if device.type == "cuda":
        if device.index is None:
            device = usable_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not grouped:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Workers(device, dist.get_rank(), dist.get_world_size())
    finally:
        if not grouped:
            dist.destroy_process_group()
