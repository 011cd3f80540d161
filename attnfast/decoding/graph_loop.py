"""A loop that replays a search's whole token as a CUDA graph, which later searches use again.

A graph holds addresses and numbers, and runs no Python. It is made of the step's Program, whose
guards prove that the step needs none. The search moves into its bucket's tensors, and out again.
"""

import contextlib
import itertools
import threading
from typing import Any

import numpy as np
import torch

from attnfast.decoding import nests
from attnfast.decoding.beams import Beams
from attnfast.decoding.constraints import room_for, with_room
from attnfast.decoding.loops import Loop, Match
from attnfast.decoding.search_bucket import GraphSpec, SearchBucket, spec_of
from attnfast.decoding.torch_search import TorchSearch
from attnfast.runtime.gpu import buckets
from attnfast.runtime.gpu.stages import check_can_be_recorded
from attnfast.runtime.refusal import Refusal

_LONGEST_PATH = 4096  # under a graph, each step looks for n-grams in the longest possible output
_taking = threading.Lock()  # or two threads could make a bucket under one key


class GraphLoop(Loop):
    """Replays each token as a CUDA graph. If making it raises a `Refusal`, the search is intact.

    It can also make a search's first step, as one with all beams, of which only one is living. The
    match is then for a state that has them all, but whose tensors need hold nothing.
    """

    search: TorchSearch

    def __init__(self, search: TorchSearch, match: Match, needs_graph: bool) -> None:
        self._needs_graph, self._has_grown = needs_graph, False
        if search.has_paths and search.last_step > _LONGEST_PATH:
            raise Refusal(f"no_repeat_ngram needs a max_length of at most {_LONGEST_PATH:,}")
        if not match.keeps_its_state:
            raise Refusal("its state changes in shape or in dtype")
        spec = spec_of(search, match)
        search.check_vocabulary(match.vocabulary)
        # An alias keeps its memory, even if another thread gives a weight new data meanwhile.
        self._weights = {at: match.inputs[at].detach() for at in spec.weights}
        beams = search.beams if search.steps else search.first_beams(are_all_stepped=True)
        with _taking:
            self._bucket = bucket = self._take_bucket(search, match, spec, beams)
        self._first_unread = search.steps
        try:
            self._load(search, match, beams)
        except BaseException:
            self._release()
            raise
        search.beams, search.stepped = bucket.beams, (len(beams.limits), beams.tokens.shape[1])
        super().__init__(search, match)
        # With other rows than as written, it would draw other random numbers.
        self.follows_the_batch = bool(spec.executable.draws)

    def goes_on(self) -> bool:
        return self.guards_hold()

    def _take_bucket(
        self, search: TorchSearch, match: Match, spec: GraphSpec, beams: Beams
    ) -> SearchBucket:
        weights = self._weights.values()
        setting, addresses = buckets.setting_of(search.device), [x.data_ptr() for x in weights]
        prefixes = beams.prefixes is not None and beams.prefixes.shape[1]
        paths = search.has_paths and room_for(search.last_step)
        key = spec.executable, setting, search.rules, prefixes, paths, *match.symbols, *addresses
        for searches in itertools.count():  # that other threads are running on such a bucket
            bucket: Any = buckets.find((searches, key))
            if bucket is None:
                break
            if bucket.in_use.acquire(blocking=False):
                return bucket
        beams = beams if search.steps else beams.on(torch.device("cpu"))
        bucket = buckets.made(lambda: SearchBucket(search, match, spec, beams))
        bucket.in_use.acquire()
        self._has_grown = True
        bucket.keep((searches, key), weights)
        return bucket

    def _load(self, search: TorchSearch, match: Match, beams: Beams) -> None:
        bucket, state = self._bucket, nests.tensors_in(search.state)
        if search.steps:
            for fixed, array in zip(bucket.beams, beams, strict=True):
                if fixed is not None and array is not None:
                    fixed.copy_(array)
        else:
            bucket.upload(beams)
        if (paths := bucket.constraints.paths) is not None:
            paths.zero_()
            if search.steps and search.paths is not None:
                paths.copy_(with_room(search.paths, search.last_step))
        for at in bucket.spec.copied:
            source = state[at - 1] if at <= len(state) else buckets.memory_of(match.inputs[at])
            bucket.buffers[at].copy_(source)
        once = bucket.executable.program.once
        if bucket.once.graph is not None:
            bucket.once.graph.replay(self._run_once)
        elif once:
            self._run_once()
            with contextlib.suppress(Refusal):  # it then runs directly for each search
                check_can_be_recorded(once, search.device)
                if bucket.is_worth_recording(bucket.once):
                    self._has_grown = True
                    bucket.once.record(self._run_once)

    def _run_once(self) -> None:
        self._bucket.executable.run_once(self._bucket.frame(self._weights))

    def _run_token(self) -> None:
        self._bucket.run_token(self._bucket.frame(self._weights))

    def advance(self, most: int) -> None:
        """Make up to this many tokens. If recording raises a `Refusal`, one has been made."""
        search, bucket, room = self.search, self._bucket, len(self._bucket.trail)
        if search.steps % room == 0 and search.steps > self._first_unread:
            self._read()
        if (graph := bucket.step.graph) is None:
            bucket.draw()
            self._run_token()
            search.steps += 1
            if self._needs_graph or bucket.is_worth_recording(bucket.step):
                self._has_grown = True
                bucket.step.record(self._run_token)
            return
        for _ in range(min(most, search.steps_left, room - search.steps % room)):
            if self.follows_the_batch:
                bucket.draw()
            graph.replay(self._run_token)
            search.steps += 1

    def close(self, is_last: bool) -> None:
        search, bucket = self.search, self._bucket
        try:
            beams = self._read()
            if is_last:
                search.beams = beams
                return
            search.beams = Beams._make([x if x is None else x.clone() for x in bucket.beams])
            origins = search.beams.origins  # the state's rows have moved already
            origins.copy_(torch.arange(origins.numel(), device=search.device).view_as(origins))
            state = [bucket.buffers[at].clone() for at in range(1, len(self.program.given))]
            search.move_on(0, nests.filled(self.structure, state), self.shared)
            if bucket.constraints.paths is not None:
                search.paths = bucket.constraints.paths.clone()
        finally:
            del bucket
            self._release()

    def _release(self) -> None:
        self._bucket.in_use.release()
        del self._bucket  # so that an evicted one's pool is free to go
        if self._has_grown:
            buckets.trim()

    def _read(self) -> Beams:
        """Give the search's trail the steps that it lacks."""
        search, bucket = self.search, self._bucket
        first = self._first_unread % len(bucket.trail)
        last = first + search.steps - self._first_unread
        beams, trail = bucket.download(last)
        if last > first:
            made = [x[first:last] for x in bucket.outputs]
            outputs = nests.filled(self.structure_of_outputs, made)
            totals = trail[first:, 1].view(np.float64)
            search.trail.note_steps(trail[first:, 0], totals, search.stepped, outputs)
        self._first_unread = search.steps
        return beams
