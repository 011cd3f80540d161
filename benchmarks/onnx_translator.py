"""Translates with the graph of `onnx_search.py`, in a process without torch or attnfast.

    python benchmarks/onnx_translator.py GRAPH FOLDER < sentences > translations

The text goes to SentencePiece as it is, so it should be clean.
"""

import sys

import numpy as np
import onnxruntime

PAD, END = 0, 3
THREADS, BATCH = 2, 64


class Searcher:
    """The graph's beam search, on token ids."""

    def __init__(self, graph, threads=THREADS):
        """graph is a path, or a serialised model."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def search(self, sources, min_length=1, max_length=None):
        """The best tokens and their score, for each list of tokens in one batch."""
        longest = max(map(len, sources))
        limits = [2 * len(x) + 10 if max_length is None else max_length for x in sources]
        feeds = {
            "source": np.array([x + [PAD] * (longest - len(x)) for x in sources], np.int64),
            "limits": np.array(limits, np.float32),
            "min_length": np.array(min_length, np.float32),
        }
        paths, scores = (x.tolist() for x in self._session.run(None, feeds))
        return [(x[: x.index(END)], score) for x, score in zip(paths, scores, strict=True)]


class Translator:
    """Text in and text out, with the vocabularies of a model folder."""

    def __init__(self, graph, folder, threads=THREADS):
        from sentencepiece import SentencePieceProcessor  # a search on ids does without it

        self.searcher = Searcher(graph, threads)
        self.source, self.target = (
            SentencePieceProcessor(f"{folder}/{side}.spm") for side in ("source", "target")
        )

    def translate(self, sentences, batch=BATCH):
        """One line for each sentence, in order. Sentences of like length are searched together."""
        sources = [[*self.source.encode(" ".join(x.split())), END] for x in sentences]
        order = [at for at, tokens in enumerate(sources) if len(tokens) > 1]
        order.sort(key=lambda at: len(sources[at]))
        lines = [""] * len(sources)
        for first in range(0, len(order), batch):
            own = order[first : first + batch]
            found = self.searcher.search([sources[at] for at in own])
            for at, (tokens, _) in zip(own, found, strict=True):
                lines[at] = " ".join(self.target.decode(tokens).split())
        return lines


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    lines = Translator(*sys.argv[1:]).translate(sys.stdin.buffer.read().decode().splitlines())
    sys.stdout.buffer.write("".join([f"{line}\n" for line in lines]).encode())
