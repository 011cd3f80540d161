import torch


def assert_same(layer, inputs, actual, expected):
    """The same outputs, and the same gradients for the inputs and every parameter."""

    def gradients(outputs):
        loss = sum(y.masked_fill(y.isinf(), 0).sin().sum() for y in outputs if y is not None)
        return torch.autograd.grad(loss, [*inputs, *layer.parameters()], materialize_grads=True)

    torch.testing.assert_close(list(actual), list(expected), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients(actual), gradients(expected), rtol=1e-4, atol=2e-5)
