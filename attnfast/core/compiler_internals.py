"""The private torch APIs that only compiled steps need. Dynamo's own are in capture/dynamo.py.

It is imported at the first capture. If a newer torch makes that fail, all runs as written.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

DispatchMode = TorchDispatchMode
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
_without_autocast = torch._C._DisableAutocast

# The modules that torch's own functions, as an fx graph calls them, say that they are from.
OPERATOR_MODULES = ("torch._C._linalg", "torch._C._nn", "torch._ops.aten")
# What `tensor.data` is in an fx graph.
DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
# The method that runs a module's hooks and its forward.
MODULE_CALL = torch.nn.Module._call_impl.__name__


def as_python(expression: Any) -> str:
    """Python source for a sympy expression, which may hold torch's own functions."""
    return PythonPrinter().doprint(expression)


def is_fake(tensor: object) -> bool:
    return type(tensor) is FakeTensor


def numbers_in(tensor: Tensor) -> Any:
    """A real tensor's elements as nested lists, while fake tensors are in use."""
    with _disable_current_modes():
        return tensor.tolist()


def named_arguments(
    aten_operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All arguments of a call, with the defaults, in the order of the operator's schema."""
    arguments = aten_operator._schema.arguments
    given = dict(zip([x.name for x in arguments], args, strict=False)) | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in arguments}


@contextlib.contextmanager
def with_fakes_like(example: Tensor) -> Iterator[None]:
    """Run operators on fake tensors like this one, with symbolic sizes."""
    assert isinstance(example, FakeTensor)
    with example.fake_mode, enable_python_dispatcher():
        yield


@contextlib.contextmanager
def as_captured(example: Tensor) -> Iterator[None]:
    """As `with_fakes_like`, and without autocast."""
    with _without_autocast(), with_fakes_like(example):
        yield
