"""SentencePiece vocabularies: text to token ids and back."""

import io
from collections.abc import Sequence

from attnfast.rnnsearch.config import END, PAD, START, UNKNOWN
from attnfast.support.errors import InputError
from attnfast.support.extras import require

WORD_START = "\u2581"
# SentencePiece's trainer aborts the process on a word of 65,536 characters, and normalisation can
# turn one character into 18, so it is fed text in stretches of this many.
_STRETCH = 2000


class Vocabulary:
    """The subwords or words of one language, from a serialised SentencePiece model."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = require("sentencepiece").SentencePieceProcessor(model_proto=serialized)

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int, words: bool = False) -> "Vocabulary":
        """Learn up to `size` whole words, or pieces by byte-pair encoding."""
        model = io.BytesIO()
        stretches = (s[i : i + _STRETCH] for s in sentences for i in range(0, len(s), _STRETCH))
        try:
            require("sentencepiece").SentencePieceTrainer.train(
                sentence_iterator=stretches,
                model_writer=model,
                model_type="word" if words else "bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                max_sentence_length=4 * _STRETCH,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                num_threads=1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            needed = len(set().union(*sentences) | {" "}) + END + 1
            if needed > size and not words:
                raise InputError(
                    f"a vocabulary of {size:,} cannot hold this text's characters: "
                    f"raise --vocabulary to at least {needed:,}"
                ) from None
            raise InputError(f"no vocabulary can be learnt from this text: {error}") from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    def encode(self, sentence: str) -> list[int]:
        """Return the sentence's token ids, followed by END."""
        return [*self._processor.encode(sentence), END]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(tokens)).split())

    def split(self, sentence: str) -> list[str]:
        """Return the text of each token of `encode(sentence)` but END, unknown ones included."""
        return list(self._processor.encode(sentence, out_type=str))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(token) for token in tokens]
