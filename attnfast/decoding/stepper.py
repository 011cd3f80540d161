"""Decides what makes a search's next tokens: the step as written, or a loop over its Program."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.decoding import graphs, nests
from attnfast.decoding.choices import check_logits
from attnfast.decoding.search import Search, Step, checked
from attnfast.engine import cache
from attnfast.engine.refusal import Refusal, StepFailed, refuse

if TYPE_CHECKING:
    from attnfast.decoding.loops import Loop


def _token(given: list[Tensor], outline: Any, step: Step, output: Any) -> list[Tensor]:
    """What the engine captures: [tokens, *state] -> [logits, *new state, *outputs], all tensors."""
    tokens = given[0]
    for tensor in given[1:]:
        _check_rows(tensor, tokens)  # which also gives them the same symbols
    features, new, outputs = checked(step(tokens, nests.filled(outline, given[1:])), tokens.shape)
    logits = output(features)
    check_logits(logits, features)
    if not nests.has_outline(new, outline):
        refuse("its new state has another nest, or other memories, than it was given")
    outline_of_outputs = nests.outline_of(nests.mapped(outputs, _check_output))
    if nests.has_dict_subclass(outline_of_outputs):  # Dynamo may not see its attributes as they are
        refuse("its outputs are in a subclass of dict")
    cache.describe_results(outline_of_outputs)
    tensors = nests.tensors_in([new, outputs])
    for tensor in tensors:
        _check_rows(tensor, tokens)
    return [logits, *tensors]


def _check_output(output: Any) -> Any:
    if not isinstance(output, Tensor):
        refuse("one of its outputs is no tensor")
    return output


def _check_rows(tensor: Tensor, tokens: Tensor) -> None:
    if tensor.dim() < 2 or tensor.shape[0] != tokens.shape[0] or tensor.shape[1] != tokens.shape[1]:
        refuse("a result does not start with the (B, beams) of its tokens")


class Stepper:
    def __init__(self, search: Search, cuda_graph: bool | None, compiles: bool = True) -> None:
        """Unless it compiles, a step runs as written or as a graph."""
        can_capture = graphs.can_capture_on(search.device)
        if cuda_graph and not can_capture:
            raise ValueError(f"cuda_graph=True needs a state on a CUDA device, got {search.device}")
        self._search, self._captures = search, cache.captures_of(search.step)
        self._wants_graph, self._needs_graph = can_capture and cuda_graph is not False, cuda_graph
        self._compiles = compiles and backends.forced.name != "reference"
        self._others_are_served = bool(self._captures.kept) and not self._captures.has_missed
        self._captures.has_missed = False
        self._loop: Loop | None = None
        self._replayer: graphs.Replayer | None = None

    @property
    def is_replaying(self) -> bool:
        return self._replayer is not None

    def advance(self) -> None:
        """By one token or, in a native loop, by many."""
        search, before = self._search, self._search.steps
        try:
            if self._wants_graph and search.steps == 1:
                self._start_graph()
            if not self._replayer and not (self._loop and self._loop.goes_on()):
                self._loop = self._start_loop()
            (self._replayer or self._loop or search).advance()
        except StepFailed as failure:
            # As written, it raises the error that its author would see, or catches it.
            self._captures.note(str(failure))
            self._loop, self._replayer, self._compiles = None, None, False
        self._captures.steps += search.steps - before

    def release(self) -> None:
        if self._replayer is not None:
            self._replayer.release()

    def _start_loop(self) -> "Loop | None":
        search, captures = self._search, self._captures
        if not self._compiles or not (captures.kept or captures.is_due):
            return None
        # A first step has one beam, and perhaps another state. It is captured after the others.
        match = self._match(captures.is_due and (search.steps > 0 or self._others_are_served))
        if match is None:
            captures.has_missed |= search.steps > 0
            return None
        from attnfast.decoding import loops  # with sympy, which a short job does without

        return loops.start(search, match)

    def _start_graph(self) -> None:
        search, captures = self._search, self._captures
        self._wants_graph = False
        if not (self._needs_graph or captures.kept or captures.is_due):
            return
        graphs.pad(search)
        try:
            if (match := self._match(self._needs_graph or captures.is_due)) is None:
                raise Refusal(captures.refusal or "it is not captured yet")
            self._replayer = graphs.Replayer(search, match, bool(self._needs_graph))
        except Refusal as refusal:
            if self._needs_graph:
                raise ValueError(f"cuda_graph=True, but this step is no graph: {refusal}") from None
            cache.log.info("the step at %s is no CUDA graph: %s", captures.place, refusal)

    def _match(self, may_capture: bool) -> cache.Match | None:
        search = self._search
        search.align()
        tokens = search.tokens.clone(memory_format=torch.contiguous_format)
        given = [tokens, *nests.tensors_in(search.state)]
        context = nests.outline_of(search.state), search.step, search.output
        match = self._captures.match(_token, given, context, may_capture)
        if match is None:
            return None
        # A Program reads one beam's copy of what it never changes. Other code may have changed it.
        for tensor in [given[at] for at in match.capture.invariant if at - 1 not in search.shared]:
            if not torch.equal(tensor, tensor[:, :1].expand_as(tensor)):
                return None
        return match
