"""Run under torchrun: each rank trains on one sentence, and must get the mean gradient."""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import attnfast
from tests.pytorch.common import Decoder, agree_and_exit, batch, on_reference, with_gradients

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = Decoder()
    parallel = DistributedDataParallel(model)
    for _ in range(2):  # a parameter that got no gradient would fail the second round
        inputs = batch()
        model.zero_grad()
        with attnfast.use_backend("cpu"):
            outputs = parallel(*(x[rank : rank + 1] for x in inputs))
        (2 * sum(y.square().sum() for y in outputs)).backward()
        _, expected = on_reference(with_gradients, model, model, *inputs)
        torch.testing.assert_close([p.grad for p in model.parameters()], expected)
    agree_and_exit()
