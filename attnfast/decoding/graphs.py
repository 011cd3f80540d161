"""Replays a search's whole token as a CUDA graph, and keeps graphs for later searches.

A graph holds addresses and numbers, and runs no Python. It is made of the step's Program, whose
guards prove that the step needs none. A later search reuses it if the same Program serves, with the
same sizes and with every tensor from outside the state where it was.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.decoding import nests, state
from attnfast.decoding.constraints import with_room
from attnfast.decoding.search import Search
from attnfast.engine.cache import Match
from attnfast.engine.refusal import Refusal

_MOST_KEPT = 16
_LONGEST_PATH = 4096  # under a graph, each step looks for n-grams in the longest possible output


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """What replays the device's part of work(), which is not done now."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    return graph.replay


def can_capture_on(device: torch.device) -> bool:
    return device.type == "cuda"


def pad(search: Search) -> None:
    """Add stopped copies of the first sentence, up to a power of two, so that shapes repeat."""
    count = len(search.beams.widths)
    if padding := (1 << (count - 1).bit_length()) - count:
        search.keep([*range(count), *[0] * padding])
        search.beams.widths[count:].zero_()


class _NoWaits(torch_internals.DispatchMode):
    """Refuses an operator that a graph could not hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [x for x in torch_internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        made = [x for x in torch_internals.tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.device != self.device for x in given + made):
            raise Refusal(f"its {op} uses a tensor that is not on {self.device}")
        if _waits(op, given):
            raise Refusal(f"its {op} waits for the device")
        return result


def _waits(op: Any, tensors: list[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor or "index_put" in str(op):
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@dataclass
class _Bucket:
    """Fixed tensors for the searches of one shape, and the graph that works on them."""

    buffers: list[Tensor]
    outputs: list[Tensor]  # of the latest step
    replay: Callable[[], None] | None = None


# A search takes its bucket out while it runs, so no two share one.
_kept: OrderedDict[Any, _Bucket] = OrderedDict()
_lock = threading.Lock()


def _memory_of(tensor: Tensor) -> Tensor:
    """All from its first element to its last, as a Program's buffer is."""
    reaches = [(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided([sum(reaches) + 1 if tensor.numel() else 0], [1])


def _room_for(tensors: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


class Replayer:
    """Takes over an aligned search that has made its first step, or raises a `Refusal`."""

    def __init__(self, search: Search, match: Match, may_be_random: bool) -> None:
        _check_repeats(search, match, may_be_random)
        self._search, self._interpreter = search, match.capture.interpreter
        self._frame = frame = self._interpreter.start(match.inputs, match.symbols)
        self._invariant = match.capture.invariant
        search.check_vocabulary(match.result_shapes[0][-1])
        if search.paths is not None:
            search.paths = with_room(search.paths, search.last_step)

        # Weights are read where they lie. All else is this search's own, and is copied.
        given = len(match.capture.program.given)
        lasting, of_memories = self._interpreter.lasting, match.capture.inputs_in_context(0)
        outside = [x for x in lasting if given <= x < len(match.inputs) and x not in of_memories]
        own = {x: _memory_of(frame.buffers[x]) for x in lasting if x not in outside}
        arrays = [
            search.beams,
            search.clock,
            search.chooser.ends,
            search.permitted,
            search.paths,
            match.inputs[:given],
            own,
        ]
        tensors = nests.tensors_in(arrays)
        self._key = (
            match.capture,
            *match.symbols,
            search.rules,
            search.device,
            *[frame.buffers[x].data_ptr() for x in outside],
            search.beams.prefixes is None,
            *[(x.shape, x.dtype) for x in tensors],
        )
        with _lock:
            kept = _kept.pop(self._key, None)
        if kept is None:
            outputs = self._try_step(match.inputs[:given])[given:]
            kept = _Bucket(_room_for(tensors), _room_for(outputs))
        self._bucket = kept
        self._outputs = nests.filled(match.capture.description, kept.outputs)
        fixed = map(Tensor.copy_, self._bucket.buffers, tensors)
        search.beams, *arrays, self._given, own = nests.filled(nests.outline_of(arrays), fixed)
        search.clock, search.chooser.ends, search.permitted, search.paths = arrays
        frame.buffers |= own

    def advance(self) -> None:
        bucket, search = self._bucket, self._search
        if bucket.replay is not None:
            bucket.replay()
        else:
            self._token()  # which also loads its kernels, as cannot be done in a capture
            bucket.replay = capture(self._token, search.device)
        search.trail.note_step(search.beams, search.stepped, self._outputs)
        search.steps += 1

    def release(self) -> None:
        with _lock:
            _kept[self._key] = self._bucket
            while len(_kept) > _MOST_KEPT:
                _kept.popitem(last=False)

    def _try_step(self, given: list[Tensor]) -> list[Tensor]:
        """It changes nothing, so after a refusal the search can go on."""
        with _NoWaits(self._search.device):
            return self._interpreter.step(self._frame, given)

    def _token(self) -> None:
        search, given = self._search, self._given
        results = self._interpreter.step(self._frame, given)
        logits, *new = results[: len(given)]
        for fixed, output in zip(self._bucket.outputs, results[len(given) :], strict=True):
            fixed.copy_(output)
        search.keep_books(search.choose_from_logits(logits))
        given[0].copy_(search.beams.tokens)
        moved = [(given[at], x) for at, x in enumerate(new, 1) if at not in self._invariant]
        if search.paths is not None:
            moved.append((search.paths, search.paths))
        for fixed, rows in moved:
            fixed.copy_(state.followed(rows, search.beams.origins, search.stepped))


def _check_repeats(search: Search, match: Match, may_be_random: bool) -> None:
    program = match.capture.program
    if search.paths is not None and search.last_step > _LONGEST_PATH:
        raise Refusal(f"no_repeat_ngram needs a max_length of at most {_LONGEST_PATH:,}")
    if not match.keeps_its_state():
        raise Refusal("its state changes in shape or in dtype")
    if not may_be_random and any(x.has_effects for x in program.step):
        raise Refusal("it may draw random numbers, and a padded batch would draw others")
