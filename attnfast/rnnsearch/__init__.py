"""The RNNsearch translator. Only the model and the search work without the `translate` extra."""

from attnfast.rnnsearch.alignment import Alignment
from attnfast.rnnsearch.config import PRESETS, ModelConfig, TrainingConfig
from attnfast.rnnsearch.evaluation import Report, evaluate
from attnfast.rnnsearch.model import RNNsearch
from attnfast.rnnsearch.pairs import read_pairs
from attnfast.rnnsearch.search import BeamResult, beam_search
from attnfast.rnnsearch.text import read_lines, read_parallel
from attnfast.rnnsearch.training import History, train
from attnfast.rnnsearch.translator import Translator
from attnfast.support import moved as _moved
from attnfast.support.errors import InputError

_moved.register_moved_names()

__all__ = [
    "PRESETS",
    "Alignment",
    "BeamResult",
    "History",
    "InputError",
    "ModelConfig",
    "RNNsearch",
    "Report",
    "TrainingConfig",
    "Translator",
    "beam_search",
    "evaluate",
    "read_lines",
    "read_pairs",
    "read_parallel",
    "train",
]
