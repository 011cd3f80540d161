"""Decides what makes a search's next tokens: the step as written, or a loop over its Program."""

import contextlib
import functools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.capture import cache, work
from attnfast.decoding import nests, token
from attnfast.decoding.native_search import NativeSearch
from attnfast.decoding.search import Search
from attnfast.decoding.state import size_of_a_beam
from attnfast.decoding.torch_search import TorchSearch
from attnfast.runtime import gpu
from attnfast.runtime.refusal import Refusal, StepFailed, log
from attnfast.runtime.state import thread

if TYPE_CHECKING:  # a job too short for a capture does without the loops' modules
    from attnfast.capture.steps import StepCapture
    from attnfast.decoding.loops import Loop, Match

_MOST_DEMANDED = 2  # captures that `compile=True` makes in one search


class Stepper:
    def __init__(self, search: Search, compile: bool | None, cuda_graph: bool | None) -> None:
        if thread.trial and not thread.trial.compiles:
            compile = cuda_graph = False
        if cuda_graph and not gpu.has_graphs(search.device):
            got = "ROCm" if search.device.type == "cuda" else search.device
            raise ValueError(f"cuda_graph=True needs a state on a CUDA device, got {got}")
        if cuda_graph and compile is False:
            raise ValueError("compile must be True or None with cuda_graph=True, got False")
        if compile and backends.forced.name == "reference":
            raise ValueError(
                "compile=True, but use_backend('reference') runs every step as written"
            )
        self._search = search
        self._captures: cache.Captures[StepCapture] = cache.captures_of(search.step)
        self._compiles = compile is not False and backends.forced.name != "reference"
        self._demanded = _MOST_DEMANDED if compile else 0
        self._needs_graph = bool(cuda_graph)
        by_default = cuda_graph is None and self._compiles and gpu.has_graphs(search.device)
        self._wants_graph = self._needs_graph or by_default
        self._others_are_served = bool(self._captures.kept) and not self._captures.has_missed
        self._captures.has_missed = False
        self._loop: Loop | None = None

    def advance(self, most: int) -> None:
        """Make one token or, in a loop, up to this many."""
        search, captures, before = self._search, self._captures, self._search.steps
        if not (self._compiles or self._wants_graph):
            return search.advance(most)
        if not (captures.kept or self._demanded or self._needs_graph or captures.is_due):
            return self._advance_as_written(most)
        try:
            if not (self._loop and self._loop.goes_on()):
                self.close(is_last=False)
                self._loop = self._start_graph() if self._wants_graph else self._start_loop()
            if self._loop is None:
                return self._advance_as_written(1)
            self._loop.advance(most)
        except StepFailed as failure:
            # As written, it raises the error that its author would see, or catches it.
            captures.note(str(failure))
            self.close(is_last=False)
            self._compiles = self._wants_graph = False
        except Refusal as refusal:
            if self._needs_graph:
                raise ValueError(f"cuda_graph=True, but this step is no graph: {refusal}") from None
            log.info("the step at %s is no CUDA graph: %s", captures.place, refusal)
            self.close(is_last=False)
            self._wants_graph = False
        captures.steps += search.steps - before

    def _advance_as_written(self, most: int) -> None:
        """Make up to this many tokens, and count their work, until a capture is due."""
        search, captures = self._search, self._captures
        search.align()
        before, size = search.steps, math.prod(search.stepped) * self._size_of_a_beam
        if not captures.weight.is_outdated(size) or not work.can_count() or cache.watcher():
            until_due = math.ceil(captures.steps_left / captures.weight.of(size))
            search.advance(min(most, max(until_due, 1)))
        elif before == 0:  # which is often unlike the others
            search.advance()
        else:
            search.advance(1, functools.partial(captures.weight.counted, search.step, size))
        captures.steps += (search.steps - before) * captures.weight.of(size)

    @functools.cached_property
    def _size_of_a_beam(self) -> int:
        return size_of_a_beam(self._search.state)

    def lets_it_shrink(self) -> bool:
        """End the loop, unless that gains more by keeping its shape."""
        if self._loop and not self._loop.follows_the_batch:
            return False
        self.close(is_last=False)
        return True

    def close(self, is_last: bool = True) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(is_last)
        if is_last and thread.trial and (refusal := self._captures.refusal):
            thread.trial.refusals[self._captures.place] = refusal

    @property
    def _is_due(self) -> bool:
        return self._demanded > 0 or self._captures.is_due

    def _start_loop(self) -> "Loop | None":
        search, captures = self._search, self._captures
        if not self._compiles:
            return None
        if search.device.type == "cuda" and not self._demanded:
            state = nests.tensors_in(search.state)
            if sum([x.numel() for x in state]) < heuristics.SMALLEST_STATE_WITHOUT_A_GRAPH:
                return None
        # A first step may have another state than the others, so it is captured after them.
        match = self._match(self._is_due and (search.steps > 0 or self._others_are_served))
        captures.has_missed |= match is None and search.steps > 0
        if match is None:
            return None
        from attnfast.decoding import loops, native_loop

        if isinstance(search, NativeSearch) and native_loop.can_serve(match):
            return native_loop.NativeLoop(search, match)
        return loops.TorchLoop(search, match)

    def _start_graph(self) -> "Loop | None":
        search, captures = self._search, self._captures
        assert isinstance(search, TorchSearch)
        is_needed = self._needs_graph and search.steps == 1
        from attnfast.decoding.graph_loop import GraphLoop

        if search.steps == 0:
            if captures.kept and (match := self._match_at_first_step()):
                with contextlib.suppress(Refusal):  # the next step will meet it again, if it lasts
                    return GraphLoop(search, match, self._needs_graph)
            return None
        if not (is_needed or captures.kept or self._is_due):
            return None
        if (match := self._match(is_needed or self._is_due)) is None and is_needed:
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
        call = token.call_of(given, search.state, search.step, search.output)
        is_demanded = self._demanded > 0 and search.steps > 0
        try:
            if watcher := cache.watcher(*given):
                raise Refusal(watcher)
            if (found := captures.find(call)) is None and may_capture:
                # One capture then serves every number of sentences and of beams.
                resize = token.resized if isinstance(search, NativeSearch) else None
                found = captures.capture(call, resize=resize)
                self._demanded -= is_demanded
        except Refusal as refusal:
            captures.note(str(refusal), refusal.place)
            if is_demanded:
                why = captures.refusal
                raise ValueError(f"compile=True, but the step cannot be compiled: {why}") from None
            return None
        return Match(found, call) if found else None

    def _match(self, may_capture: bool) -> "Match | None":
        search = self._search
        search.align()
        given = [search.tokens, *search.given]
        if (match := self._match_for(given, may_capture)) is None:
            return None
        # A Program reads one beam's copy of what it never changes. Other code may have changed it.
        for tensor in [given[at] for at in match.capture.invariant if at - 1 not in search.shared]:
            if search.stepped[1] > 1 and not torch.equal(tensor, tensor[:, :1].expand_as(tensor)):
                return None
        return match
