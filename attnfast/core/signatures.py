"""What was decided about calls, by all that the decision looked at.

Checks take longer than a short sentence's kernel, so each kind of call is checked only once.
"""

from typing import Any

from attnfast.backends import forced
from attnfast.core.operands import Tensors
from attnfast.core.torch_internals import autocast_state

Signature = tuple[Any, ...]

MOST_DECISIONS = 4096
# They hold no tensors. None is never a key, so it may be looked up like a signature.
decisions: dict[Signature | None, Any] = {}


def signature_of(tensors: Tensors, *options: Any) -> Signature | None:
    """For plain tensors in eager mode. None if one is not dense, as the checks will then say."""
    signature: list[Any] = [options, forced.name, autocast_state()]
    try:
        for name, x in tensors.items():
            signature += name, x.shape, x.stride(), x.dtype, x.device, x.layout
    except (AttributeError, RuntimeError):
        return None
    return tuple(signature)


def remember(signature: Signature | None, decision: object) -> None:
    if signature is not None:
        if len(decisions) >= MOST_DECISIONS:
            decisions.clear()
        decisions[signature] = decision
