"""Decides what makes a search's next tokens: the step as written, or a loop over its Program."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.capture import cache
from attnfast.decoding import nests
from attnfast.decoding.choices import Output, check_logits
from attnfast.decoding.search import Search, Step, checked
from attnfast.runtime import gpu
from attnfast.runtime.refusal import Refusal, StepFailed, log, refuse

if TYPE_CHECKING:  # a job too short for a capture does without the loops' modules
    from attnfast.capture.steps import StepCapture
    from attnfast.decoding.loops import Loop, Match


def _token(given: list[Tensor], structure: Any, step: Step, output: Output) -> list[Tensor]:
    """What the engine captures: [tokens, *state] -> [logits, *new state, *outputs], all tensors."""
    tokens = given[0]
    for tensor in given[1:]:
        _check_rows(tensor, tokens)  # which also gives them the same symbols
    features, new, outputs = checked(step(tokens, nests.filled(structure, given[1:])), tokens.shape)
    logits = output(features)
    check_logits(logits, features)
    if not nests.has_structure(new, structure):
        refuse("its new state has another nest, or other memories, than it was given")
    structure_of_outputs = nests.structure_of(nests.mapped(outputs, _check_output))
    # Dynamo may not see the attributes of such a dict as they are.
    if nests.has_dict_subclass(structure_of_outputs):
        refuse("its outputs are in a subclass of dict")
    cache.describe_results(structure_of_outputs)
    tensors = nests.tensors_in([new, outputs])
    for tensor in tensors:
        _check_rows(tensor, tokens)
    return [logits, *tensors]


def _check_output(output: Any) -> Any:
    return output if isinstance(output, Tensor) else refuse("one of its outputs is no tensor")


def _check_rows(tensor: Tensor, tokens: Tensor) -> None:
    if tensor.dim() < 2 or tensor.shape[0] != tokens.shape[0] or tensor.shape[1] != tokens.shape[1]:
        refuse("a result does not start with the (B, beams) of its tokens")


class Stepper:
    def __init__(self, search: Search, cuda_graph: bool | None, compiles: bool = True) -> None:
        """Unless it compiles, a step runs as written or, if cuda_graph is True, as a graph."""
        if cuda_graph and not gpu.has_graphs(search.device):
            got = "ROCm" if search.device.type == "cuda" else search.device
            raise ValueError(f"cuda_graph=True needs a state on a CUDA device, got {got}")
        self._search = search
        self._captures: cache.Captures[StepCapture] = cache.captures_of(search.step)
        self._compiles = compiles and backends.forced.name != "reference"
        self._needs_graph = bool(cuda_graph)
        by_default = cuda_graph is None and self._compiles and gpu.has_graphs(search.device)
        self._wants_graph = self._needs_graph or by_default
        self._others_are_served = bool(self._captures.kept) and not self._captures.has_missed
        self._captures.has_missed = False
        self._loop: Loop | None = None

    def advance(self, most: int) -> None:
        """Make one token or, in a loop, up to this many."""
        search, before = self._search, self._search.steps
        try:
            if not (self._loop and self._loop.goes_on()):
                self.close(is_last=False)
                self._loop = self._start_graph() if self._wants_graph else self._start_loop()
            self._loop.advance(most) if self._loop else search.advance()
        except StepFailed as failure:
            # As written, it raises the error that its author would see, or catches it.
            self._captures.note(str(failure))
            self.close(is_last=False)
            self._compiles = self._wants_graph = False
        except Refusal as refusal:
            if self._needs_graph:
                raise ValueError(f"cuda_graph=True, but this step is no graph: {refusal}") from None
            log.info("the step at %s is no CUDA graph: %s", self._captures.place, refusal)
            self.close(is_last=False)
            self._wants_graph = False
        self._captures.steps += search.steps - before

    def shrink(self, widths: list[int]) -> None:
        if self._search.can_shrink(widths) and (not self._loop or self._loop.follows_the_batch):
            self.close(is_last=False)
            self._search.shrink(widths)

    def close(self, is_last: bool = True) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(is_last)

    def _start_loop(self) -> "Loop | None":
        search, captures = self._search, self._captures
        if not self._compiles or not (captures.kept or captures.is_due):
            return None
        if search.device.type == "cuda":
            state = nests.tensors_in(search.state)
            if sum([x.numel() for x in state]) < heuristics.SMALLEST_STATE_WITHOUT_A_GRAPH:
                return None
        # A first step has one beam, and perhaps another state. It is captured after the others.
        match = self._match(captures.is_due and (search.steps > 0 or self._others_are_served))
        captures.has_missed |= match is None and search.steps > 0
        return match.start(search) if match else None

    def _start_graph(self) -> "Loop | None":
        search, captures = self._search, self._captures
        is_needed = self._needs_graph and search.steps == 1
        if not (is_needed or captures.kept or captures.is_due):
            return None
        from attnfast.decoding.graph_loop import GraphLoop

        if search.steps == 0:
            if captures.kept and (match := self._match_at_first_step()):
                with contextlib.suppress(Refusal):  # the next step will meet it again, if it lasts
                    return GraphLoop(search, match, self._needs_graph)
            return None
        if (match := self._match(is_needed or captures.is_due)) is None and is_needed:
            raise Refusal(captures.refusal or "its state differs between a sentence's beams")
        return GraphLoop(search, match, self._needs_graph) if match else None

    def _match_at_first_step(self) -> "Match | None":
        """Use the graph of the later steps, if their guards hold for a first one with all beams."""
        search = self._search
        shape, state = (search.stepped[0], search.rules.width), nests.tensors_in(search.state)
        tokens = torch.empty(shape, dtype=torch.int64, device=search.device)
        match = self._match_for([tokens, *[x.new_empty(shape + x.shape[2:]) for x in state]], False)
        # A graph takes it for granted that each token is one of the output's.
        fits = match and max(search.sentences.starts) < match.vocabulary and not match.capture.draws
        return match if fits else None

    def _match_for(self, given: list[Tensor], may_capture: bool) -> "Match | None":
        from attnfast.decoding.loops import Match

        search, captures = self._search, self._captures
        context = nests.structure_of(search.state), search.step, search.output
        # Detached, or Dynamo would guard on which of them are views.
        local = {"function": _token, "given": [x.detach() for x in given], "context": context}
        try:
            if watcher := cache.watcher(*given):
                raise Refusal(watcher)
            found = captures.find(local) or (may_capture and captures.capture(local))
        except Refusal as refusal:
            captures.note(str(refusal), refusal.place)
            return None
        return Match(found, local) if found else None

    def _match(self, may_capture: bool) -> "Match | None":
        search = self._search
        search.align()
        tokens = search.tokens.clone(memory_format=torch.contiguous_format)
        given = [tokens, *nests.tensors_in(search.state)]
        if (match := self._match_for(given, may_capture)) is None:
            return None
        # A Program reads one beam's copy of what it never changes. Other code may have changed it.
        for tensor in [given[at] for at in match.capture.invariant if at - 1 not in search.shared]:
            if not torch.equal(tensor, tensor[:, :1].expand_as(tensor)):
                return None
        return match
