"""The few changes that would gain most, each with the user's line and the time at stake."""

import inspect
import os
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from attnfast import layers
from attnfast.profiling import names
from attnfast.profiling.contender import Contender
from attnfast.profiling.inspection import Inspection, Product
from attnfast.profiling.names import ModuleNames
from attnfast.profiling.parts import Trace
from attnfast.profiling.table import number
from attnfast.runtime.fx_graphs import PRODUCTS
from attnfast.runtime.refusal import is_users
from attnfast.runtime.state import PASSED_OVER

_MOST_LINES, _LEAST_SHARE, _FEWEST_REPEATS, _LONGEST_CAUSE = 3, 0.03, 3, 200
_LAYERS = tuple([getattr(layers, x) for x in layers.__all__])
# A user can do nothing about the first, and little about the second.
_BY_DESIGN = re.compile("defers its own gradients")
_HARMLESS = re.compile("too small to gain|nothing in it would gain|too few operators")
_UNSEEN = "No module of the model ran in this thread, so the parts are of the run's other work."


class _Advice(NamedTuple):
    line: str
    text: str
    ms: float
    of: Contender
    helps_fused: bool = True
    call: str = ""  # the part that ran as written

    @property
    def share(self) -> float:
        return min(self.ms / (self.of.timing.ms or 1), 1)

    def __str__(self) -> str:
        mode, total = "fused" if self.of.is_fused else "eager", self.of.timing.ms or 0
        stake = f"{number(self.share * total)} of {number(total)} ms in {mode}"
        return f"{os.path.basename(self.line)}: {self.text} At stake: {stake}."


def advice_for(eager: Trace | None, fused: Trace | None, seen: Inspection) -> list[str]:
    found = [*_repeated_products(eager, fused, seen)]
    if fused:
        found += _passed_over(fused, seen)
    if traced := fused or eager:
        found += _waits(traced, seen)
    chosen: list[_Advice] = []
    for advice in sorted(found, key=lambda x: (not x.helps_fused, -x.share)):
        if advice.share >= _LEAST_SHARE and not any(_is_said(advice, x, fused) for x in chosen):
            chosen.append(advice)
    has_weights = eager is not None and next(eager.contender.model.parameters(), None) is not None
    is_unseen = has_weights and eager and not eager.typical.calls and not seen.has_used_weights
    return [*[_UNSEEN] * bool(is_unseen), *map(str, chosen)][:_MOST_LINES]


def _is_said(new: _Advice, old: _Advice, fused: Trace | None) -> bool:
    """Whether both are about one line, or about the same time in a caller and its callee."""
    if not (fused and new.call and old.call):
        return new.line == old.line and new.text == old.text
    callers = fused.typical.callers
    is_within = (
        new.call == old.call or old.call in callers[new.call] or new.call in callers[old.call]
    )
    return new.line == old.line or (is_within and new.ms > old.ms / 2)


def _repeated_products(
    eager: Trace | None, fused: Trace | None, seen: Inspection
) -> Iterator[_Advice]:
    for product in seen.products.values():
        if product.repeats < max(_FEWEST_REPEATS, product.calls / 2):
            continue
        is_hoisted = fused is not None and _is_hoisted(product, fused)
        if (traced := eager if is_hoisted or not fused else fused) is None:
            continue
        parts, labels = traced.contender.timing.parts, traced.labels
        own = [name for name, label in labels.items() if product.module in label.modules]
        own = [x for x in own if traced.typical.calls[x] >= product.repeats]
        ms = sum([parts.get(x, 0) + parts.get(x + names.BACKWARD, 0) for x in own])
        # Its module may do more than the product, or there may be none.
        is_a_layer = own and product.weight is None
        stake = ms * product.repeats / product.calls if is_a_layer else product.repeated_ms
        subject = f"the product with {product.weight}" if product.weight else product.module
        layer = _layer_around(product.module, ModuleNames(traced.contender.model))
        remedy = f"Call {layer}.prepare" if layer else "Compute it"
        text = (
            f"{subject or 'a product'} gets the same input as the last time in {product.repeats:,} "
            f"of its {product.calls:,} calls. {remedy} once, before the loop"
            f"{', as fused does' * is_hoisted}."
        )
        yield _Advice(product.line, text, stake, traced.contender, not is_hoisted)


def _layer_around(path: str | None, module_names: ModuleNames) -> str | None:
    """The name of the layer of attnfast's that this module is, or is a part of."""
    own = module_names.modules.get(path or "")
    ours = {k: x for k, x in module_names.modules.items() if isinstance(x, _LAYERS)}
    return next((name for name, x in ours.items() if any(y is own for y in x.modules())), None)


def _is_hoisted(product: Product, fused: Trace) -> bool:
    for name, label in fused.labels.items():
        if label.operation is not None and label.operation.kind in {*PRODUCTS, "convolution"}:
            is_same = product.module in label.modules or label.operation.line == product.line
            if is_same and 0 < fused.typical.calls.get(name, 0) <= product.calls / 2:
                return True
    return False


def _passed_over(fused: Trace, seen: Inspection) -> Iterator[_Advice]:
    contender, inclusive = fused.contender, fused.typical.as_written
    as_written = {name: fused.as_ms_of_the_total(x) for name, x in inclusive.items()}
    modules, module_names = dict(contender.model.named_modules()), ModuleNames(contender.model)
    callers = {x.module: x.line for x in seen.products.values()}
    for path, method, notes in contender.report._calls:
        name = module_names.of_call(modules[path], method) or path
        what = name if all(x.kind == PASSED_OVER for x in notes) else f"a part of {name}"
        for note in [x for x in notes if x.kind == PASSED_OVER and not _BY_DESIGN.search(x.what)]:
            reason, line = _without_its_place(note.what)
            if line := line or _first_line(getattr(modules[path], method)) or callers.get(name):
                text = f"{what} runs as written. The cause: {reason}."
                helps = not _HARMLESS.search(reason)
                yield _Advice(line, text, as_written.get(name, 0), contender, helps, name)
    for place, refusal in contender.trial.refusals.items():
        reason, line = _without_its_place(refusal)
        text = f"the search's step runs as written. The cause: {reason}."
        yield _Advice(
            line or place, text, as_written.get(names.STEP, 0), contender, call=names.STEP
        )


def _without_its_place(refusal: str) -> tuple[str, str | None]:
    """A short cause, and its line unless that is in one of Python's own frozen modules."""
    parts = re.fullmatch(r"(.*), at (.+:\d+)", refusal, re.DOTALL)
    cause, line = parts.groups() if parts else (refusal, "")
    cause = re.sub(r"(?<![\w.])/\S+/", "", cause)  # a file's folders
    cause = textwrap.shorten(cause, _LONGEST_CAUSE, placeholder=" ...")
    return cause, None if line.startswith("<frozen ") else line or None


def _first_line(method: object) -> str | None:
    code = getattr(inspect.unwrap(method), "__code__", None)  # type: ignore[arg-type]
    is_known = code is not None and is_users(code.co_filename)
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_known else None


def _waits(traced: Trace, seen: Inspection) -> Iterator[_Advice]:
    """A wait costs the time for which the device is then idle, and not the time that it takes."""
    device = traced.contender.timing.device
    idle = traced.as_ms_of_the_total(traced.typical.idle_after_waits)
    for line, count in seen.waits.items():
        if device and count >= _FEWEST_REPEATS:
            text = f"the host waits for the device {count:,} times. Keep this value on the device."
            yield _Advice(line, text, idle * count / max(device.waits, count), traced.contender)
