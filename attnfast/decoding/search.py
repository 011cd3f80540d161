"""A running beam search, one token at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.backends.base import Backend
from attnfast.core import kernels
from attnfast.core.routing import DIRECT, route_of
from attnfast.decoding import bookkeeping, nests
from attnfast.decoding.beams import Beams
from attnfast.decoding.choices import Choices, Chooser, Output
from attnfast.decoding.constraints import LEAST_ROOM, Constraints, with_room
from attnfast.decoding.nests import is_memory
from attnfast.decoding.rules import Rules, Sentences
from attnfast.decoding.sampling import draw_seeds
from attnfast.decoding.state import followed, sentences_in
from attnfast.decoding.trail import Trail
from attnfast.decoding.transfers import uploaded
from attnfast.triton_kernels.tiles import MOST_SLOTS

Step = Callable[[Tensor, Any], tuple[Tensor, Any] | tuple[Tensor, Any, Any]]

# With fewer queries the CPU's kernels take another form of tanh for large inputs. A sentence's last
# bits would then depend on how far its batch has narrowed, and int8 magnifies them.
_FEWEST_SLOTS = 4


class Search:
    """One search. Each token takes `align`, the step, `choose` and `conclude`, as in `advance`."""

    def __init__(
        self,
        step: Step,
        state: Any,
        output: Output,
        *,
        start: Any,
        max_length: Any,
        prefix: Any = None,
        generator: torch.Generator | None = None,
        seeds: Tensor | None = None,
        **options: Any,
    ) -> None:
        """As `generate`. A caller that makes its own batches gives the sentences' `seeds`."""
        self.step, self.output, self.rules = step, output, Rules.checked(**options)
        count, self.device = sentences_in(state)
        self.sentences = Sentences.checked(count, self.rules, start, max_length, prefix)
        needs_seeds = self.rules.samples and seeds is None
        self._seeds = draw_seeds(count, generator) if needs_seeds else seeds
        self.is_native = self.device.type == "cpu" and route_of() is DIRECT and kernels.are_usable()
        self.backend = backends.loaded["cpu"] if self.is_native else self._triton()
        self.trail = Trail(count, self.is_native)
        # The state, its (B, beams), and whether each of its rows has moved to its beam's slot yet.
        self.state = nests.mapped(state, lambda x: x.unsqueeze(1) if isinstance(x, Tensor) else x)
        self.stepped, self.is_aligned = (count, 1), False
        # The places of those of its tensors that are the same for all beams of a sentence.
        self.shared: frozenset[int] = frozenset()
        self.steps, self.last_step = 0, max(self.sentences.limits, default=-1)
        self.has_paths = 0 < self.rules.no_repeat_ngram <= self.last_step
        self._vocabulary: int | None = None

    @property
    def steps_left(self) -> int:
        return self.last_step + 1 - self.steps

    # The next four are lazy, because a CUDA graph supplies its own buffers.

    @functools.cached_property
    def beams(self) -> Beams:
        return self.first_beams().on(self.device)

    @functools.cached_property
    def chooser(self) -> Chooser:
        return Chooser(self.rules, self.device, self.backend)

    @functools.cached_property
    def paths(self) -> Tensor | None:
        shape = len(self.sentences.limits), 1, LEAST_ROOM
        return self.beams.moves.new_zeros(shape) if self.has_paths else None

    @functools.cached_property
    def permitted(self) -> Tensor | None:
        """A mask of the tokens that are not forbidden, or None. It needs `check_vocabulary`."""
        if not self.rules.forbidden:
            return None
        assert self._vocabulary is not None
        permitted = np.ones(self._vocabulary, bool)
        permitted[list(self.rules.forbidden)] = False
        return uploaded(torch.from_numpy(permitted), self.device)

    def first_beams(self, are_all_stepped: bool = False) -> Beams:
        """The beams before the first step, which usually has one for each sentence, in NumPy."""
        beams = Beams.start(self.sentences, self.rules, self._seeds, self.device, self.is_native)
        if are_all_stepped and self.rules.samples:
            beams.totals[:] = 0
        return beams

    @property
    def constraints(self) -> Constraints:
        prefixes = self.beams.prefixes
        is_forced = prefixes is not None and self.steps < prefixes.shape[1]
        return Constraints(self.permitted, self.paths, prefixes if is_forced else None)

    @property
    def tokens(self) -> Tensor:
        """The tokens that the next step reads. At the first, a sentence has one beam."""
        return self.beams.tokens if self.steps else self.beams.tokens[:, :1]

    @property
    def least_width(self) -> int:
        """The beams are narrowed once no sentence has this many."""
        batch, slots = self.beams.tokens.shape
        return slots if batch * slots > heuristics.FREE_ROWS and slots > _FEWEST_SLOTS else 0

    def advance(self) -> None:
        self.align()
        given = nests.tensors_in(self.state) if self.stepped[1] == 1 else []
        features, new, outputs = checked(self.step(self.tokens.clone(), self.state), self.stepped)
        returned = enumerate(zip(given, nests.tensors_in(new) if given else [], strict=False))
        unchanged = frozenset([at for at, (old, own) in returned if old is own])
        self.conclude(self.choose(features), new, unchanged, outputs)

    def align(self) -> None:
        """Give each beam the state and the path of the one that it goes on from."""
        if self.is_aligned:
            return
        origins = self.beams.origins if self.steps else self.beams.origins[:, :1]
        follow = origins, self.stepped, self.is_native
        if self.paths is not None:
            self.paths = with_room(followed(self.paths, *follow, ()), self.steps)
        is_same_shape = origins.shape == self.stepped
        self.state = followed(self.state, *follow, self.shared if is_same_shape else ())
        if self.stepped[1] == 1:
            self.shared = frozenset(range(len(nests.tensors_in(self.state))))
        self.stepped, self.is_aligned = tuple(origins.shape), True  # type: ignore[assignment]

    def choose(self, features: Tensor) -> Choices:
        chooser = self.chooser
        return chooser.from_features(features, self.output, self.beams, self.allowed, self.steps)

    def conclude(self, choices: Choices, state: Any, shared: frozenset[int], outputs: Any) -> None:
        """Extend every beam by a token."""
        bookkeeping.advance(self.beams, choices, self.chooser, self.steps)
        self.trail.note_step(self.beams, self.stepped, outputs)
        self.move_on(1, state, shared)

    def move_on(self, steps: int, new_state: Any, shared: frozenset[int]) -> None:
        self.steps += steps
        self.state, self.shared, self.is_aligned = new_state, shared, False

    def can_shrink(self, widths: list[int]) -> bool:
        return 0 in widths or max(widths) < self.least_width

    def shrink(self, widths: list[int]) -> None:
        """Drop the sentences that have finished, and the slots that no sentence needs."""
        if 0 in widths:
            rows = self.trail.drop_finished(self.beams, widths)
            index = uploaded(torch.tensor(rows, device="cpu"), self.device)
            self.beams = self.beams.of_sentences(index)
            # Only the memories lose rows here. `align` picks those of the tensors.
            self.state = nests.mapped(self.state, lambda x: x.select(rows) if is_memory(x) else x)
        if max(widths) < self.least_width:
            self.beams = self.beams.narrowed(max(*widths, _FEWEST_SLOTS))

    def check_vocabulary(self, vocabulary: int) -> None:
        if vocabulary == self._vocabulary:
            return
        if (before := self._vocabulary) is not None:
            raise ValueError(f"output must give {before} logits at every step, got {vocabulary}")
        given = {"end": self.rules.ends, "forbidden": self.rules.forbidden}
        given |= {f"prefix[{at}]": tuple(x) for at, x in enumerate(self.sentences.prefixes or ())}
        for name, tokens in given.items():
            if (top := max(tokens, default=0)) >= vocabulary:
                raise ValueError(
                    f"{name} must be among the output's {vocabulary} tokens, got {top}"
                )
        self._vocabulary = vocabulary

    def allowed(self, vocabulary: int) -> Tensor | None:
        self.check_vocabulary(vocabulary)
        now = self.beams.now(self.steps)
        return self.constraints.allowed(self.tokens, self.rules, now, vocabulary)

    def _triton(self) -> Backend | None:
        fits = max(self.rules.width, len(self.rules.ends)) <= MOST_SLOTS
        return backends.triton_for(self.device) if fits and route_of() is DIRECT else None


def checked(returned: Any, stepped: tuple[int, ...]) -> tuple[Tensor, Any, Any]:
    """Check what a step returned, and give its features, its state and its outputs."""
    has_parts = isinstance(returned, tuple | list) and len(returned) in (2, 3)
    if not has_parts or not isinstance(returned[0], Tensor):
        wanted = "(features, state) or (features, state, outputs)"
        raise TypeError(f"step must return {wanted}, got {returned!r:.60}")
    features = returned[0]
    if features.dim() != 3 or features.shape[:2] != stepped:
        raise ValueError(
            f"step must return features shaped (B, beams, width), with the (B, beams) of its "
            f"tokens, {tuple(stepped)}, got {tuple(features.shape)}. Finished sentences "
            "leave the batch, so whatever has a row for each sentence belongs in the state"
        )
    return features, returned[1], returned[2] if len(returned) == 3 else None
