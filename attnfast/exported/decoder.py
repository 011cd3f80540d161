"""Loads an exported decoder, and searches with it. Nothing here imports torch."""

import functools
import itertools
import os
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from attnfast import heuristics
from attnfast.decoding.hypothesis import Hypothesis, NotANumberError
from attnfast.decoding.native_beams import hypotheses_of, start_beams
from attnfast.decoding.rules import LARGEST, Rules, Sentences, check_vocabulary
from attnfast.decoding.seeds import Seeds
from attnfast.exported import bad_indices, nesting, storage, timing, validation
from attnfast.exported.inputs import Inputs, Named, Values
from attnfast.exported.preparation import Prepared
from attnfast.exported.storage import Exported
from attnfast.program import loop_plan
from attnfast.program.sizes import value_of
from attnfast.support import lfs
from attnfast.support.extras import MissingExtraError
from attnfast.support.native import import_cpu_kernels
from attnfast.support.saving import FilePath


def load(path: FilePath) -> "Decoder":
    """Load what `attnfast.export` wrote. It needs neither torch nor the model's code.

    The file is read whole and checked, and nothing in it is run as Python.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    with open(path, "rb"):  # for the usual errors, which name the file
        kernels = cpu_kernels()
    try:
        return Decoder(storage.read(path), kernels)
    except storage.NewerFormatError as error:
        raise ValueError(f"{path} has {error}: upgrade attnfast") from None
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:
        lfs.check_file(path)
        why = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(f"{path} is damaged, or is no exported decoder: {why:.200}") from None


def cpu_kernels() -> tuple[Any, str]:
    """The compiled module, and the instruction set that it is to run."""
    if isinstance(kernels := import_cpu_kernels(), str):
        raise RuntimeError(f"an exported decoder needs the CPU kernels, but {kernels}")
    return kernels


def _thread_count() -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked) > 0:
        return min(int(asked), os.cpu_count() or 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, heuristics.MOST_THREADS_OF_A_LOADED_DECODER)


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Only a handler runs code during a search that is neither attnfast's nor NumPy's."""
    modules = [x.f_globals.get("__name__", "") for x, _ in traceback.walk_tb(error.__traceback__)]
    return not all(name.startswith(("attnfast.", "numpy.")) for name in modules)


class Decoder:
    """What `load` returns. Several threads may search with one, and so may forked processes."""

    def __init__(self, exported: Exported, kernels: tuple[Any, str]) -> None:
        validation.check(exported)
        self.notes, self._nest_of_outputs = dict(exported.notes), exported.outputs
        self._kernels, self._threads = kernels, _thread_count()
        self._inputs = Inputs(exported)
        self._prepared, program = Prepared(exported, kernels, self._threads), exported.program
        self._vocabulary, self._outputs = program.results[0].shape[-1], program.outputs
        self._operations = exported.encoder + exported.program.operations

    def generate(
        self,
        inputs: Any,
        *,
        start: int | Sequence[int] | np.ndarray,
        end: int | Iterable[int],
        max_length: int | Sequence[int] | np.ndarray,
        beam: int = 1,
        min_length: int = 0,
        length_penalty: float = 1.0,
        n_best: int = 1,
        no_repeat_ngram: int = 0,
        forbidden: Iterable[int] = (),
        prefix: Sequence[Sequence[int]] | np.ndarray | None = None,
        log_softmax: bool = True,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[list[Hypothesis]]:
        """Each sentence's n_best hypotheses, as from `attnfast.generate`, with arrays for tensors.

        Args:
            inputs: arrays or tensors, nested like the example that was exported.
            seed: gives the samples that `generator=torch.Generator().manual_seed(seed)` would.
        """
        options = {name: x for name, x in locals().items() if name not in ("self", "seed")}
        return self.search(seeds=None if seed is None else Seeds(seed), **options)

    def time_by_operation(self, inputs: Any, **options: Any) -> dict[str, float]:
        """The milliseconds of each operation in a warm search, with `generate`'s arguments.

        The slowest comes first. "Python" is the rest of the search's time.
        """
        return timing.time_by_operation(functools.partial(self.generate, inputs, **options))

    def search(
        self,
        inputs: Any,
        seeds: np.ndarray | Seeds | None,
        *,
        start: Any,
        max_length: Any,
        prefix: Any = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """As `generate`. A caller that makes its own batches gives each sentence's seed."""
        rules = Rules.checked(**options)
        arrays, values = self._inputs.read(inputs, rules.width)
        count = values[self._inputs.batch]
        sentences = Sentences.checked(count, rules, start, max_length, prefix)
        if count == 0:
            return []
        check_vocabulary(value_of(self._vocabulary, values), rules, sentences)
        if rules.samples and not isinstance(seeds, np.ndarray):
            seeds = (seeds or Seeds(None)).draw(count)
        beams = start_beams(*self._kernels, rules, sentences, seeds)
        try:
            loop, status = self._run(beams, arrays, values, max(sentences.limits))
            if status == loop_plan.IS_OVER:
                has_outputs = self._nest_of_outputs != ["constant", None]
                pick = functools.partial(self._picked, loop, values) if has_outputs else None
                return hypotheses_of(beams, pick)
            if (step := beams.progress()[0]) == 0:
                arrays[0] = "start", np.array(sentences.starts)
            why = bad_indices.explained(self._operations, arrays, values)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, NotANumberError) or _is_from_a_signal_handler(error):
                raise
            why = f"the decoder's file is damaged, or it cannot serve these shapes: {error!s:.200}"
            raise ValueError(why) from None
        raise IndexError(why or f"a token, an index or a length is out of range, at step {step}")

    def _run(self, beams: Any, arrays: Named, values: Values, limit: int) -> tuple[Any, int]:
        """Run the native loop to its end, and return it with its status."""
        plan, native = self._prepared.plan_for(values, limit)
        buffers = self._prepared.weights | {buffer: x for buffer, (_, x) in arrays.items()}
        loop = self._kernels[0].Loop(native, beams, *plan.arguments(values, buffers), True)
        status = loop_plan.GOES_ON
        with timing.observer_of(loop, plan, beams, values) as observer:
            while status == loop_plan.GOES_ON:  # it returns now and then, for Python's signals
                status = loop.run(LARGEST, self._threads, observer)
        return loop, status

    def _picked(self, loop: Any, values: Values, paths: list[list[int]]) -> list[Any]:
        """The outputs of each hypothesis, from the rows of all steps that led to it."""
        recorded, tables = dict(zip(self._prepared.recorded, loop.take_outputs(), strict=True)), []
        for at, view in enumerate(self._outputs):
            rest = [value_of(size, values) for size in view.shape[2:]]
            rows = recorded.get(at, np.empty(0, np.uint8)).view(view.dtype)
            tables.append(rows.reshape(loop.rows(), *rest))
        nests = itertools.repeat(self._nest_of_outputs)
        return list(map(nesting.filled, nests, [iter([x[rows] for x in tables]) for rows in paths]))
