"""A call on its own, whose keys serve no other."""

from typing import Any

from attnfast.core import arguments
from attnfast.core.arguments import Lengths
from attnfast.core.dispatch import Dispatch
from attnfast.core.operands import Operands
from attnfast.core.routing import DIRECT, Route, route_of
from attnfast.core.signatures import decisions, remember, signature_of


def attend_once(
    operands: Operands,
    activation: str,
    slope: float,
    dropout_p: float,
    need_matrix: bool,
    key_lengths: Lengths | None = None,
) -> Any:
    """The context and the weights or, without a value, None and the scores.

    The operands are unchecked, under their names in `KINDS`. It may edit the dict.
    """
    route, signature, dispatch = route_of(*operands.values()), None, None
    if route is DIRECT and type(activation) is str and type(slope) is float:
        signature = signature_of(operands, activation, slope, dropout_p != 0, key_lengths is None)
        dispatch = decisions.get(signature)
    if dispatch is None:
        dispatch = _decide(operands, activation, slope, route, dropout_p != 0, key_lengths)
        if signature is not None and dispatch.is_lasting:
            remember(signature, dispatch)
    elif key_lengths is not None:
        key, batch = operands["key"], dispatch.fold.batch
        operands["live"] = arguments.lengths_to_padding(
            key_lengths, batch, key.shape[-2], key.device
        )
    elif dispatch.takes_them_as_they_come:
        return dispatch.launch(operands, route, need_matrix)
    return dispatch.run(operands, route, dropout_p, need_matrix)


def _decide(
    operands: Operands,
    activation: str,
    slope: float,
    route: Route,
    drops: bool,
    key_lengths: Lengths | None,
) -> Dispatch:
    """It adds the lengths to the operands, as padding."""
    given, attends = dict(operands), "value" in operands
    key = given.pop("key")
    if "score_vector" in given:
        keys = arguments.check_keys(key, given.pop("score_vector"), activation, slope)
    else:
        keys = arguments.check_dot_keys(key, slope)
    if attends:
        keys = arguments.add_value(keys, given.pop("value"))
    if key_lengths is not None:
        batch = arguments.fold_of(given["query"], keys).batch
        padding = arguments.lengths_to_padding(key_lengths, batch, key.shape[-2], key.device)
        given["live"] = operands["live"] = padding
    keys = arguments.add_padding(keys, given.pop("live", None))
    return Dispatch(keys, given, arguments.dtype_of_call(key), route, attends, drops)
