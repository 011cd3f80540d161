"""The RNNsearch translator. Only the model and the search work without the `translate` extra."""

from typing import TYPE_CHECKING

from attnfast.support.lazy import lazy_names as _lazy_names

# Each name is imported on first use. The imports below repeat this table for type checkers.
_HOMES = {
    "Alignment": "attnfast.rnnsearch.alignment",
    "BeamResult": "attnfast.rnnsearch.search",
    "History": "attnfast.rnnsearch.checkpoints",
    "InputError": "attnfast.support.errors",
    "ModelConfig": "attnfast.rnnsearch.config",
    "PRESETS": "attnfast.rnnsearch.config",
    "RNNsearch": "attnfast.rnnsearch.model",
    "Report": "attnfast.rnnsearch.evaluation",
    "TrainingConfig": "attnfast.rnnsearch.config",
    "Translator": "attnfast.rnnsearch.translator",
    "beam_search": "attnfast.rnnsearch.search",
    "evaluate": "attnfast.rnnsearch.evaluation",
    "read_lines": "attnfast.rnnsearch.text",
    "read_pairs": "attnfast.rnnsearch.pairs",
    "read_parallel": "attnfast.rnnsearch.text",
    "train": "attnfast.rnnsearch.training",
}

if TYPE_CHECKING:
    from attnfast.rnnsearch.alignment import Alignment as Alignment
    from attnfast.rnnsearch.checkpoints import History as History
    from attnfast.rnnsearch.config import PRESETS as PRESETS
    from attnfast.rnnsearch.config import ModelConfig as ModelConfig
    from attnfast.rnnsearch.config import TrainingConfig as TrainingConfig
    from attnfast.rnnsearch.evaluation import Report as Report
    from attnfast.rnnsearch.evaluation import evaluate as evaluate
    from attnfast.rnnsearch.model import RNNsearch as RNNsearch
    from attnfast.rnnsearch.pairs import read_pairs as read_pairs
    from attnfast.rnnsearch.search import BeamResult as BeamResult
    from attnfast.rnnsearch.search import beam_search as beam_search
    from attnfast.rnnsearch.text import read_lines as read_lines
    from attnfast.rnnsearch.text import read_parallel as read_parallel
    from attnfast.rnnsearch.training import train as train
    from attnfast.rnnsearch.translator import Translator as Translator
    from attnfast.support.errors import InputError as InputError
else:
    __all__, __getattr__, __dir__ = _lazy_names(__name__, _HOMES)
