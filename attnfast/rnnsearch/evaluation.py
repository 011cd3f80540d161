"""BLEU and chrF from sacreBLEU, overall and by source length, for several models side by side."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from attnfast.rnnsearch import plots
from attnfast.rnnsearch.config import check_choice, check_integer
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.text import as_saved, clean_sentence, count_words
from attnfast.rnnsearch.translation import TextTranslator, Unknowns
from attnfast.support import pictures, tables
from attnfast.support.errors import InputError, argument
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, write_file

# sacreBLEU's others need further packages, or download a model.
TOKENIZERS = ("13a", "intl", "zh", "char", "none")
_PROGRESS_STEP = 512  # sentences
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")
# Thai, Lao, Tibetan, Myanmar, Khmer and kana, which like Han are written without spaces.
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


@dataclass(frozen=True)
class Scores:
    """Each model's scores on the sentences of `min_words` to `max_words` source words."""

    min_words: int
    max_words: int
    sentences: int
    bleu: dict[str, float]
    chrf: dict[str, float]


@dataclass(frozen=True)
class Report:
    overall: Scores
    by_length: list[Scores]
    signatures: dict[str, str]
    skipped: int  # pairs with an empty side

    def table(self) -> str:
        names = list(self.overall.bleu)
        header = [f"{name} {metric}" for metric in ("BLEU", "chrF") for name in names]
        rows = [["Source words", "Sentences", *header]]
        for scores in (self.overall, *self.by_length):
            label = "all" if scores is self.overall else _label(scores)
            figures = [f"{value:.1f}" for value in (*scores.bleu.values(), *scores.chrf.values())]
            rows.append([label, f"{scores.sentences:,}", *figures])
        lines = [tables.table(rows)]
        lines += [f"{metric}: {signature}" for metric, signature in self.signatures.items()]
        if self.skipped:
            lines.append(f"Pairs skipped for an empty side: {self.skipped:,}")
        return "\n".join(lines)

    def save_json(self, path: FilePath) -> None:
        write_file(path, (json.dumps(asdict(self), indent=2) + "\n").encode())

    def save_plot(self, path: FilePath) -> None:
        """Draw BLEU against source length into a .png or .svg file."""
        ranges = {_label(s): (s.min_words + s.max_words) / 2 for s in self.by_length}
        curves = {name: [s.bleu[name] for s in self.by_length] for name in self.overall.bleu}
        pictures.save(lambda: plots.bleu_figure(ranges, curves), path)


def evaluate(
    translators: Mapping[str, TextTranslator],
    pairs: Iterable[Sequence[str]],
    *,
    beam: int = 5,
    length_penalty: float = 1.0,
    tokenize: str | None = None,
    lowercase: bool = False,
    bucket_words: int = 10,
    quiet: bool = False,
) -> Report:
    """Score named translators on (source, reference) pairs, in buckets `bucket_words` wide.

    A source may be followed by several references, as in (source, reference, reference).
    `tokenize` is by default "13a", or "zh" or "char" for references written without spaces.
    """
    if tokenize is not None:
        check_choice("tokenize", tokenize, TOKENIZERS)
    check_integer("bucket_words", bucket_words)
    if not isinstance(translators, Mapping) or not translators:
        raise InputError(f"translators must map names to Translators, got {translators!r:.60}")
    sacrebleu = require("sacrebleu")
    given = _checked(pairs)
    whole = sorted(filter(all, given), key=lambda pair: len(pair[0]))  # like lengths batch well
    if not whole:
        raise InputError("the test text has no pair with words on both sides")
    sources, references = zip(*whole, strict=True)
    first_references = [own[0] for own in references]
    fitting = _fitting_tokenizer(first_references)
    tokenize = tokenize or fitting

    def say(note: str) -> None:
        if not quiet:
            print(note, file=sys.stderr)

    for name, translator in translators.items():
        unknowns = Unknowns(translator, Corpus.like(pairs, []).place)
        unknowns.count(source for source, _ in given)
        if unknowns.total:
            say(f"{name}: {unknowns}")
    outputs = {
        name: _translate(name, translator, sources, quiet, beam=beam, length_penalty=length_penalty)
        for name, translator in translators.items()
    }
    for note in _tokenizer_notes(tokenize, fitting, first_references, outputs):
        say(note)
    # Unforced, it would warn of tokenised text too, and advise an argument of its own.
    bleu = sacrebleu.BLEU(tokenize=tokenize, lowercase=lowercase, force=True)
    chrf = sacrebleu.CHRF(lowercase=lowercase)

    def score(min_words: int, max_words: int, lines: Sequence[int]) -> Scores:
        expected = list(itertools.zip_longest(*(references[line] for line in lines)))
        chosen = {name: [output[line] for line in lines] for name, output in outputs.items()}
        bleu_scores, chrf_scores = (
            {name: metric.corpus_score(output, expected).score for name, output in chosen.items()}
            for metric in (bleu, chrf)
        )
        return Scores(min_words, max_words, len(lines), bleu_scores, chrf_scores)

    lengths = list(map(count_words, sources))
    buckets: dict[int, list[int]] = {}
    for line, length in enumerate(lengths):
        buckets.setdefault(length - (length - 1) % bucket_words, []).append(line)
    overall = score(min(lengths), max(lengths), range(len(lengths)))
    # A signature counts the references of its metric's latest score.
    signatures = {"BLEU": str(bleu.get_signature()), "chrF": str(chrf.get_signature())}
    by_length = [score(low, low + bucket_words - 1, buckets[low]) for low in sorted(buckets)]
    return Report(overall, by_length, signatures, len(given) - len(whole))


def _checked(pairs: Iterable[Sequence[str]]) -> list[tuple[str, list[str]]]:
    """Each source, cleaned, with those of its references that have words."""
    checked = []
    for number, pair in enumerate(pairs):
        where = f"pairs[{number}]"
        if not isinstance(pair, tuple | list) or len(pair) < 2:
            raise InputError(f"{where} must be a source and its references, got {pair!r:.60}")
        # sacreBLEU gets the references uncleaned, or its signature would promise other numbers.
        references = [as_saved(x) for x in pair[1:] if clean_sentence(x, where)]
        checked.append((clean_sentence(pair[0], where), references))
    return checked


def _tokenizer_notes(
    tokenize: str, fitting: str, references: Sequence[str], outputs: Mapping[str, Sequence[str]]
) -> list[str]:
    option = argument("tokenize")
    if fitting != "13a" and tokenize not in (fitting, "char"):
        return [
            f"the references have no spaces between words, so BLEU with {tokenize} means little: "
            f"set {option} to {fitting}"
        ]
    if _is_tokenised(references):
        return [f"the references look tokenised: set {option} to none"] * (tokenize == "13a")
    return [
        f"{name} writes tokenised text, but the references are not, which may lower its scores: "
        "tokenise them as its training text was"
        for name, output in outputs.items()
        if _is_tokenised(output)
    ]


def _is_tokenised(sentences: Sequence[str]) -> bool:
    return 2 * sum(x.rstrip().endswith(" .") for x in sentences) > len(sentences)


def _fitting_tokenizer(references: Sequence[str]) -> str:
    """BLEU counts runs of up to four words, and 13a finds words only at spaces."""
    text = " ".join(word for reference in references for word in reference.split())
    words = text.count(" ") + 1
    characters = len(text) - words + 1
    han, other = (len(script.findall(text)) for script in (_HAN, _OTHER_UNSPACED))
    is_segmented = words >= 4 * len(references) and characters <= 7 * words
    if is_segmented or han + other < characters / 3:
        return "13a"
    return "zh" if han > 10 * other else "char"


def _translate(
    name: str, translator: TextTranslator, sources: Sequence[str], quiet: bool, **search: Any
) -> list[str]:
    output: list[str] = []
    hidden = quiet or not sys.stderr.isatty()
    with require("tqdm").tqdm(desc=name, total=len(sources), leave=False, disable=hidden) as bar:
        for start in range(0, len(sources), _PROGRESS_STEP):
            output += translator.translate(sources[start : start + _PROGRESS_STEP], **search)
            bar.update(len(output) - start)
    return output


def _label(scores: Scores) -> str:
    return f"{scores.min_words}-{scores.max_words}"
