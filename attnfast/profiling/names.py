"""What a profile calls a model's modules, and the parts that are no module."""

import inspect
import os
import traceback
from collections.abc import Iterable

from torch import Tensor, nn

from attnfast.core.torch_internals import own_buffers, own_parameters
from attnfast.runtime.refusal import OUR_FOLDER, is_users

_THIS_FOLDER = os.path.dirname(__file__)
PYTHON, SEARCH, STEP, GRAPHS, REST = "Python", "search", "step", "CUDA graphs", "the rest"
GRADIENTS, BACKWARD = "accumulating gradients", ", backward"
OUTSIDE, IN_NO_MODULE = "(outside the model)", "(outside any module)"


class ModuleNames:
    def __init__(self, model: nn.Module) -> None:
        self._root = root = type(model).__name__
        # A bare number, as in a Sequential, would not read as a name.
        modules = [(f"{root}." * path[:1].isdigit() + path, x) for path, x in model.named_modules()]
        self.modules = {path or root: module for path, module in modules}
        self.paths = {id(module): path for path, module in modules}
        # A table that is tied to an output layer goes by that layer's name.
        modules.sort(key=lambda each: not isinstance(each[1], nn.Embedding))
        self._owners = {
            id(x): path or self._root
            for path, module in modules
            for x in (*own_parameters(module).values(), *own_buffers(module).values())
            if x is not None
        }

    def of_call(self, module: nn.Module, method: str) -> str | None:
        """None if the module is no part of the model."""
        if (path := self.paths.get(id(module))) is None:
            return None
        return path or self._root if method == "forward" else f"{path or self._root}.{method}"

    def owner_among(self, tensors: Iterable[Tensor]) -> str | None:
        """The module of the first of these that is one of the model's weights."""
        return next(filter(None, map(self._owners.get, map(id, tensors))), None)


def users_line(is_direct: bool = False) -> str | None:
    """The innermost running line of the user's code. A direct one has not called attnfast."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if is_users(file := frame.f_code.co_filename):
            return f"{file}:{line}"
        if is_direct and file.startswith(OUR_FOLDER) and not file.startswith(_THIS_FOLDER):
            return None
    return None
