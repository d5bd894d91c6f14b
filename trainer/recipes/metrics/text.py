"""CIDEr and exact match. Both compare `words`, so case and punctuation never matter."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

_LONGEST_GRAM = 4
_LENGTH_SIGMA = 6.0
_ARTICLES = {"a", "an", "the"}
# Kana and Chinese characters are written without spaces, so each is a word.
_UNSPACED = re.compile(r"([\u3040-\u30ff\u3400-\u9fff])")
_WORD = re.compile(r"(?:(?<!\w)-(?=\d))?(?:\w|[^\x00-\x7f]|(?<=\d)[.,:/](?=\d)|(?<=\w)['-](?=\w))+")

Gram = tuple[str, ...]


def words(text: str) -> list[str]:
    """Lower-case words without punctuation. `don't`, `t-shirt`, `-3` and `2.5` stay whole."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    if not text.isascii():
        text = "".join(" " if not c.isascii() and unicodedata.category(c)[0] in "PZ" else c for c in text)
    return _WORD.findall(_UNSPACED.sub(r" \1 ", text))


def exact_match(predictions: Sequence[str], references: Sequence[str | Sequence[str]]) -> float:
    """The share of predictions that equal one of their references, but for articles."""
    pairs = zip(predictions, _as_lists(references), strict=True)
    return fmean(_answer(prediction) in map(_answer, accepted) for prediction, accepted in pairs)


def cider(predictions: Sequence[str], references: Sequence[str | Sequence[str]]) -> float:
    """CIDEr-D as the COCO evaluation computes it, from 0 to 10.

    The weight of each n-gram comes from all the references, so pass a whole corpus and never average batches.
    """
    corpus = [[words(text) for text in texts] for texts in _as_lists(references)]
    images_with = Counter(
        gram for texts in corpus for gram in {g for text in texts for g in _all_grams(text)}
    )

    def weigh(text: list[str], n: int) -> dict[Gram, float]:
        counts = Counter(_grams(text, n))
        return {
            gram: count * math.log(len(corpus) / max(1, images_with[gram])) for gram, count in counts.items()
        }

    def similarity(candidate: list[str], reference: list[str]) -> float:
        # The reference implementation measures length in bigrams.
        gap = len(_grams(candidate, 2)) - len(_grams(reference, 2))
        cosines = (
            _clipped_cosine(weigh(candidate, n), weigh(reference, n)) for n in range(1, _LONGEST_GRAM + 1)
        )
        return fmean(cosines) * math.exp(-(gap**2) / (2 * _LENGTH_SIGMA**2))

    pairs = zip(map(words, predictions), corpus, strict=True)
    return 10 * fmean(fmean(similarity(candidate, text) for text in texts) for candidate, texts in pairs)


def _as_lists(references: Sequence[str | Sequence[str]]) -> list[Sequence[str]]:
    lists = [[entry] if isinstance(entry, str) else entry for entry in references]
    if not lists or not all(lists):
        raise ValueError("There must be predictions, each with at least one reference")
    return lists


def _answer(text: str) -> list[str]:
    # "A" may be the whole answer to a multiple-choice question, and "+" to another.
    whole = words(text) or text.split()
    return [word for word in whole if word not in _ARTICLES] or whole


def _grams(text: list[str], n: int) -> list[Gram]:
    return [tuple(text[start : start + n]) for start in range(len(text) - n + 1)]


def _all_grams(text: list[str]) -> list[Gram]:
    return [gram for n in range(1, _LONGEST_GRAM + 1) for gram in _grams(text, n)]


def _clipped_cosine(candidate: dict[Gram, float], reference: dict[Gram, float]) -> float:
    shared = sum(
        min(weight, reference[gram]) * reference[gram]
        for gram, weight in candidate.items()
        if gram in reference
    )
    return shared / (math.hypot(*candidate.values()) * math.hypot(*reference.values())) if shared else 0.0
