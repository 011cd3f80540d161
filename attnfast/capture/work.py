"""Counts the work of a step as it runs, so that a large one is captured sooner than a small one."""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, overrides
from torch.overrides import TorchFunctionMode

from attnfast import heuristics
from attnfast.core.torch_internals import innermost_function_mode, storage_of

_STATES = {"gru_cell": 1, "gru": 1, "lstm_cell": 2, "lstm": 2}  # that come before their weights
_WITH_WEIGHTS = {"linear", "conv1d", "conv2d", "convolution", *_STATES}
_OF_TWO_MATRICES = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_counting = threading.Lock()


class WorkCounter(TorchFunctionMode):
    """Counts torch's operators, and the multiply-adds that take as long as they do."""

    operators = work = 0

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        returned = function(*args, **(kwargs or {}))
        result = returned[0] if isinstance(returned, tuple | list) and returned else returned
        if type(result) is Tensor and not result.is_nested:
            self.operators += 1
            name = getattr(function, "__name__", "")
            if result.is_cpu and _is_computed(name, args, result):
                self.work += _work_of(name, args, result)
        return returned


def _blind_to_the_counter(has_torch_function: Callable[..., bool]) -> Callable[..., bool]:
    """Torch's Transformer layers ask this, and under a mode take a path that pads otherwise."""

    def answer(tensors: Iterable[Any]) -> bool:
        if not isinstance(mode := innermost_function_mode(), WorkCounter):
            return has_torch_function(tensors)
        mode.__exit__(None, None, None)
        try:
            return has_torch_function(tensors)
        finally:
            mode.__enter__()

    return answer


def _is_computed(name: str, args: Any, result: Tensor) -> bool:
    """Not a view, nor the room for what a kernel computes, which is no faster once captured."""
    if not (result.numel() and result.dim()) or "empty" in name:
        return False
    source = args[0] if args else None
    shares = isinstance(source, Tensor) and storage_of(source) == storage_of(result)
    return not shares or (name.endswith("_") and not name.endswith("__"))  # an edit in place


def _work_of(name: str, args: Any, result: Tensor) -> int:
    work = result.numel() * heuristics.WORK_OF_AN_ELEMENT_IN_TORCH
    parts = [y for x in args for y in (x if isinstance(x, tuple | list) else [x])]
    matrices = [x for x in parts if isinstance(x, Tensor) and x.dim() > 1]
    if name in _OF_TWO_MATRICES and len(matrices) > 1:
        return work + result.numel() * matrices[-2].shape[-1] + matrices[-1].numel()
    if name not in _WITH_WEIGHTS:
        return work
    rows = result.numel() // result.shape[1 if "conv" in name and result.dim() > 1 else -1]
    # Reading a weight costs about as much as using it for four rows.
    return work + (rows + 4) * sum([x.numel() for x in matrices[1 + _STATES.get(name, 0) :]])


def can_count() -> bool:
    """Not once `torch.compile` has made code: under the counter it would compile that again."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is None or not getattr(getattr(frames, "output_codes", None), "seen", True)


class StepWeight:
    """For how many small steps a step counts, in the wait for its capture."""

    def __init__(self) -> None:
        self._operators = self._work = self._size = 0  # when it was last counted

    def is_outdated(self, size: int) -> bool:
        """`size` is that of the step's state, with which its work grows."""
        return size > 4 * self._size or size * 64 < self._size

    def counted(self, step: Callable[..., Any], size: int, *arguments: Any) -> Any:
        if not _counting.acquire(blocking=False):  # in use by another thread: count a later step
            return step(*arguments)
        torchs_own = overrides.has_torch_function
        try:
            overrides.has_torch_function = _blind_to_the_counter(torchs_own)
            with WorkCounter() as counter:
                returned = step(*arguments)
        finally:
            overrides.has_torch_function = torchs_own
            _counting.release()
        self._operators, self._work, self._size = counter.operators, counter.work, size
        return returned

    def of(self, size: int) -> float:
        work = self._operators * heuristics.WORK_OF_AN_OPERATOR
        work += self._work * size // max(self._size, 1)
        return max(work / heuristics.WORK_OF_A_SMALL_STEP, 1)
