"""The fixed tensors of the searches of one shape, and the work of a token on them."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfast.backends.triton import TritonBackend
from attnfast.decoding import bookkeeping
from attnfast.decoding.beams import BEST, Beams
from attnfast.decoding.choices import Choices, Chooser
from attnfast.decoding.constraints import Constraints, room_for
from attnfast.decoding.loops import Match
from attnfast.decoding.torch_search import TorchSearch
from attnfast.program.ir import Operation, written_by
from attnfast.program.kernel_calls import KernelCall
from attnfast.program.loop_plan import moved_state, without_ranking
from attnfast.runtime.gpu import buckets
from attnfast.runtime.gpu.stages import GraphExecutable
from attnfast.runtime.interpreter import Frame
from attnfast.runtime.triton import operands_of
from attnfast.triton_kernels.tiles import MOST_MOVED, MOST_MOVED_BYTES, MOST_ROWS

# The trail holds the latest steps, within both of these unless it would hold fewer than eight.
_TRAIL_STEPS, _TRAIL_BYTES = 512, 1 << 20


class GraphSpec(NamedTuple):
    """What the graphs of one capture have in common, whatever their sizes."""

    executable: GraphExecutable
    step: tuple[Operation, ...]  # without the output layer, if there is a ranking
    ranking: KernelCall | None
    weights: list[int]  # the inputs that are read where they lie
    copied: list[int]  # those that a memory or the state brings


def spec_of(search: TorchSearch, match: Match) -> GraphSpec:
    capture, vocabulary = match.capture, match.vocabulary
    backend = search.backend if isinstance(search.backend, TritonBackend) else None
    rows = match.inputs[0].numel()
    fuses = backend is not None and rows <= MOST_ROWS and not search.rules.samples
    if (key := ("graph", backend, fuses, vocabulary)) not in capture.derived:
        executable = GraphExecutable(capture.program, search.device, backend, vocabulary)
        program = executable.program
        shorter, ranking = without_ranking(program)
        fuses = fuses and "weight" in ranking.operands and not match.has_empty_tensors
        of_memories = [at for at, x in enumerate(program.names) if x.startswith("L['context'][0]")]
        copied = [*range(1, len(program.given)), *of_memories]
        weights = [at for at in range(1, len(program.inputs)) if at not in copied]
        step, fused = (shorter.step, ranking) if fuses else (program.step, None)
        capture.derived[key] = GraphSpec(executable, step, fused, weights, copied)
    return capture.derived[key]


class SearchBucket(buckets.Bucket):
    """A search's fixed tensors. The beams and the trail share one array, so one copy moves all."""

    def __init__(self, search: TorchSearch, match: Match, spec: GraphSpec, beams: Beams) -> None:
        program, shape, outputs = spec.executable.program, beams.tokens.shape, match.outputs
        copied = {at: match.inputs[at] for at in spec.copied}
        super().__init__(spec.executable, match.symbols, copied, program.hoisted)
        self.spec, self.rules, self.backend = spec, search.rules, spec.executable.backend
        self.step.scratch_bytes = self.frame().bytes_in(written_by(spec.step).values())
        each = 16 * shape.numel() + sum([math.prod(a) * b.itemsize for a, b in outputs])
        room = min(max(_TRAIL_BYTES // each, 8), _TRAIL_STEPS)
        self.outputs = [self.new((room, *size), dtype) for size, dtype in outputs]

        sizes = [0 if x is None else x.numel() for x in beams]
        self.starts = [0, *itertools.accumulate(sizes)]
        self.packed = self.new([self.starts[-1] + room * 2 * shape.numel()], torch.int64)
        *arrays, trail = self.packed.tensor_split(self.starts[1:])
        self.head, self.trail = self.packed[: self.starts[-1]], trail.view(room, 2, *shape)
        pairs = zip(arrays, beams, strict=True)
        own = [like if like is None else x.view(like.dtype).view(like.shape) for x, like in pairs]
        self.beams = Beams._make(own)

        self.vocabulary, paths = match.vocabulary, None
        if search.has_paths:
            paths = self.new((*shape, room_for(search.last_step)), torch.int64)
        self.constraints = Constraints(search.permitted, paths, self.beams.prefixes)
        self.chooser = Chooser(self.rules, self.device, self.backend)
        held = *self.chooser.room_for(shape[1], self.beams.totals), self.chooser.ends
        self.nbytes += sum([x.nbytes for x in (*held, search.permitted) if x is not None])
        self.buffers[0] = self.beams.tokens

    def run_token(self, frame: Frame) -> None:
        """Make one token on the bucket's tensors. If the step raises, nothing has changed."""
        program, beams = self.executable.program, self.beams
        self.executable.run(frame, self.spec.step)
        choices = self._choose(frame)
        needs_place = self.outputs or not self.backend
        place = beams.step_counters[:1] % len(self.trail) if needs_place else None
        for trail, view in zip(self.outputs, program.outputs, strict=True):
            trail.index_copy_(0, place, frame.tensor(view)[None])  # type: ignore[arg-type]
        moved = [(frame.tensor(new), self.buffers[old.buffer]) for new, old in moved_state(program)]
        if (paths := self.constraints.paths) is not None:
            moved.append((paths.clone(), paths))
        tables = [[x.view(beams.tokens.numel(), -1) for x in xs] for xs in moved if xs[0].numel()]
        more = {"trail": self.trail, **self._moved_by_the_kernel(tables)} if self.backend else {}
        bookkeeping.advance(beams, choices, self.chooser, **more)
        if not self.backend:
            noted = torch.stack([beams.moves, beams.totals.view(torch.int64)])
            self.trail.index_copy_(0, place, noted[None])  # type: ignore[arg-type]
        for new, fixed in tables:
            torch.index_select(new, 0, beams.origins.view(-1), out=fixed)

    def _choose(self, frame: Frame) -> Choices:
        beams, ranking = self.beams, self.spec.ranking
        step = beams.step_counters[0]
        mask = self.constraints.allowed(beams.tokens, self.rules, step, self.vocabulary)
        if ranking is None:
            logits = frame.tensor(self.executable.program.results[0])
            return self.chooser.from_logits(logits, beams, mask)
        operands, width = operands_of(ranking, frame), beams.tokens.shape[1]
        return self.chooser.on_kernel(operands, width, beams, mask, ranking.function)

    def _moved_by_the_kernel(self, tables: list[list[Tensor]]) -> dict[str, Tensor]:
        """Take from the list the tables that are small enough for the kernel `advance` to move."""
        operands: dict[str, Tensor] = {}
        left = MOST_MOVED_BYTES // self.beams.tokens.shape[1]
        for at, (new, fixed) in reversed(list(enumerate(tables))):
            size, count = new[0].nbytes, len(operands) // 2
            is_in_words = size % 4 == 0 and new.data_ptr() % 4 == 0
            if is_in_words and size <= left and count < MOST_MOVED:
                operands[f"source_{count}"] = new.view(-1).view(torch.int32).view(len(new), -1)
                operands[f"target_{count}"] = fixed.view(-1).view(torch.int32).view(len(new), -1)
                left -= size
                del tables[at]
        return operands

    def upload(self, beams: Any) -> None:
        arrays = [x.ravel().view(np.int64) for x in beams if x is not None]
        self.head.copy_(torch.from_numpy(np.concatenate(arrays)), non_blocking=True)

    def download(self, steps: int) -> tuple[Beams, np.ndarray]:
        """The beams with their finished hypotheses in NumPy's arrays, and the trail's start."""
        beams, end = self.beams, self.starts[-1]
        host = self.packed[: end + steps * 2 * beams.tokens.numel()].to("cpu", copy=True).numpy()
        best = host[self.starts[BEST.start] : self.starts[BEST.stop]]
        best = best.reshape(4, *beams.best_scores.shape)
        arrays = *beams[: BEST.start], *best[:2].view(np.float64), *best[2:], *beams[BEST.stop :]
        return Beams._make(arrays), host[end:].reshape(steps, 2, *beams.tokens.shape)
