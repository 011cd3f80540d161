"""Compares a new capture with the code as written, since Dynamo only imitates Python."""

import torch
from torch import Tensor

from attnfast.capture.base import Capture
from attnfast.capture.dynamo import Local
from attnfast.core.compiler_internals import tree_leaves
from attnfast.runtime.refusal import Refusal, StepFailed

# As shares of a result's largest element. They are to find another computation, and not rounding.
TOLERANCE, TOLERANCE_OF_FEW_BITS = 1 / 256, 1 / 16
_FEW_BITS = {torch.float16, torch.bfloat16, torch.int8}


def check_agrees(capture: Capture, local: Local, must_run: bool = False) -> None:
    try:
        compiled, written = map(tree_leaves, capture.run_both(local))
    except StepFailed:  # these data would be left to the code as written anyway
        if must_run:
            raise
        return
    tolerance = TOLERANCE_OF_FEW_BITS if capture.dtypes & _FEW_BITS else TOLERANCE
    pairs = zip(compiled, written, strict=False)
    if len(compiled) != len(written) or not all(_agree(*pair, tolerance) for pair in pairs):
        raise Refusal("its capture gave other results than the code as written")


def _agree(ours: object, theirs: object, tolerance: float) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and (not isinstance(ours, int | str) or ours == theirs)
    is_alike = (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    return is_alike and is_close(ours.detach(), theirs.detach(), tolerance)


def is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if not (theirs.is_floating_point() and theirs.numel()):
        return torch.equal(ours, theirs)
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(ours, theirs, 0, tolerance * largest + 1e-6, equal_nan=True)
