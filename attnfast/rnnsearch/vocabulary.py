"""SentencePiece vocabularies: text to token ids and back."""

import functools
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from attnfast.rnnsearch.config import END, PAD, START, UNKNOWN
from attnfast.rnnsearch.text import ZERO_WIDTH_SPACE, without_zero_width_spaces
from attnfast.support.errors import InputError, argument
from attnfast.support.extras import require

WORD_START = "\u2581"
# SentencePiece's trainer aborts the process on a word of 65,536 characters, so it is fed text in
# stretches of this many.
_STRETCH = 2000
# The trainer cuts the special tokens' names out of the text. It never sees a space, so these names
# leave a literal <unk> or </s> alone. They also tell a vocabulary that keeps text as it is from
# one that normalises it to NFKC, as a stored one may.
_SPECIAL_NAMES = {
    "pad_piece": "<padding token>",
    "unk_piece": "<unknown token>",
    "bos_piece": "<start token>",
    "eos_piece": "<end token>",
}
# SentencePiece keeps three characters for itself. Three that clean text never holds stand in.
_RESERVED, _STAND_INS = f"{WORD_START}\u2585\0", "\u2028\u2029\x1c"
_HIDE, _RESTORE = str.maketrans(_RESERVED, _STAND_INS), str.maketrans(_STAND_INS, _RESERVED)
# A vocabulary of words splits at spaces alone, so there a zero-width one is a word of its own.
_HIDE_AND_SPLIT = _HIDE | str.maketrans({ZERO_WIDTH_SPACE: f" {ZERO_WIDTH_SPACE} "})
_WORD_BREAKS = re.compile(f" ?{ZERO_WIDTH_SPACE} ?")


def join_words(words: Iterable[str]) -> str:
    """With spaces, except beside one of zero width."""
    return _WORD_BREAKS.sub(ZERO_WIDTH_SPACE, " ".join(words))


def written(piece: str) -> str:
    """The text of a piece, without the mark of a word's start."""
    return piece.removeprefix(WORD_START).replace(WORD_START, " ").translate(_RESTORE)


class Vocabulary:
    """The subwords or words of one language, from a serialised SentencePiece model."""

    _knows_zero_width_spaces = False  # a stored pickle may lack it

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = require("sentencepiece").SentencePieceProcessor(model_proto=serialized)
        keeps_text = self.pieces([UNKNOWN]) == [_SPECIAL_NAMES["unk_piece"]]
        self._hide: Mapping[int, int | str] = _HIDE if keeps_text else {}
        as_piece, as_word = (
            self._processor.piece_to_id(start + ZERO_WIDTH_SPACE) != UNKNOWN
            for start in ("", WORD_START)
        )
        self._knows_zero_width_spaces = as_piece or as_word
        if as_word and not as_piece:
            self._hide = _HIDE_AND_SPLIT

    @classmethod
    def learn(
        cls, sentences: Sequence[str], size: int, words: bool = False, name: str = "size"
    ) -> "Vocabulary":
        """Learn up to `size` whole words, or pieces by byte-pair encoding.

        An error calls the size by `name`.
        """
        model = io.BytesIO()
        sentences = [x.translate(_HIDE_AND_SPLIT if words else _HIDE) for x in sentences]
        characters = set().union(*sentences) - {" "}
        stretches = (s[i : i + _STRETCH] for s in sentences for i in range(0, len(s), _STRETCH))
        try:
            require("sentencepiece").SentencePieceTrainer.train(
                sentence_iterator=stretches,
                model_writer=model,
                model_type="word" if words else "bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                normalization_rule_name="identity",
                character_coverage=1.0,
                # The coverage is a float32, which reaches 1 before a large text's rarest character.
                required_chars="" if words else "".join(sorted(characters)),
                max_sentence_length=4 * _STRETCH,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                num_threads=1,
                minloglevel=2,
                **_SPECIAL_NAMES,
            )
        except (RuntimeError, ValueError) as error:
            needed = len(characters) + len(WORD_START) + len(_SPECIAL_NAMES)
            if needed > size and not words:
                raise InputError(
                    f"a vocabulary of {size:,} cannot hold this text's characters: "
                    f"raise {argument(name)} to at least {needed:,}"
                ) from None
            raise InputError(f"no vocabulary can be learnt from this text: {error}") from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    @functools.cached_property
    def blank_tokens(self) -> frozenset[int]:
        """Those that are written as nothing but a space."""
        return frozenset(token for token in range(len(self)) if self.is_blank([token]))

    def is_blank(self, tokens: Sequence[int]) -> bool:
        """Whether these tokens are written as nothing but spaces."""
        blank = f" {ZERO_WIDTH_SPACE}"
        return not any(written(self._processor.id_to_piece(x)).strip(blank) for x in tokens)

    def encode(self, sentence: str) -> list[int]:
        """Return the sentence's token ids, followed by END."""
        return [*self._processor.encode(self._prepare(sentence)), END]

    def decode(self, tokens: Sequence[int]) -> str:
        return join_words(self._processor.decode(list(tokens)).translate(_RESTORE).split())

    def split(self, sentence: str) -> list[str]:
        """Return the text of each token of `encode(sentence)` but END, unknown ones included."""
        return list(self._processor.encode(self._prepare(sentence), out_type=str))

    def unknown(self, sentence: str) -> list[str]:
        """Return the stretches of a sentence that have no token."""
        tokens = self.encode(sentence)[:-1]
        pieces = zip(tokens, self.split(sentence), strict=True) if UNKNOWN in tokens else ()
        return [written(piece) for token, piece in pieces if token == UNKNOWN]

    def needs_lower_case(self, unknown: str) -> bool:
        """Whether a stretch is unknown because this vocabulary was learnt from lower-cased text."""
        lower = unknown.lower()
        helps = lower != unknown and len("".join(self.unknown(lower))) < len(lower)
        return helps and not self._has_upper_case

    @functools.cached_property
    def _has_upper_case(self) -> bool:
        return any(x != x.lower() for x in self.pieces(range(END + 1, len(self))))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(token) for token in tokens]

    def _prepare(self, sentence: str) -> str:
        if not self._knows_zero_width_spaces:
            sentence = without_zero_width_spaces(sentence)
        return sentence.translate(self._hide)
