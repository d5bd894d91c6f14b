import random

import pytest
from pycocoevalcap.cider.cider import Cider

from trainer.recipes.metrics import cider, exact_match
from trainer.recipes.metrics.text import words


def reference_cider(predictions, references):
    return Cider().compute_score(dict(enumerate(references)), {n: [p] for n, p in enumerate(predictions)})[0]


@pytest.mark.parametrize("seed", range(5))
def test_cider_equals_the_coco_evaluations(seed):
    chance = random.Random(seed)

    def sentence(shortest):
        return " ".join(
            chance.choices(["a", "red", "cat", "on", "mat", "dog"], k=chance.randint(shortest, 14))
        )

    references = [[sentence(1) for _ in range(chance.randint(1, 5))] for _ in range(20)]
    predictions = [sentence(0) for _ in references]
    assert cider(predictions, references) == pytest.approx(reference_cider(predictions, references))


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        (["a cat"], [["a cat"]]),
        (["", "dog"], [["a cat"], ["dog"]]),
        (["cat cat cat cat", "unseen words"], [["a cat"], ["a dog"]]),
        (["one two three four", "five six seven eight"], [["one two three four"], ["five six seven eight"]]),
    ],
)
def test_cider_agrees_on_degenerate_corpora(predictions, references):
    assert cider(predictions, references) == pytest.approx(reference_cider(predictions, references))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A T-shirt, isn\u2019t it?", ["a", "t-shirt", "isn't", "it"]),
        ("-3 or 2.5 - at 10:30.", ["-3", "or", "2.5", "at", "10:30"]),
        ("«Cafe\u0301» 猫が。 हिंदी", ["café", "猫", "が", "हिंदी"]),
    ],
)
def test_words_lose_case_and_punctuation_but_not_meaning(text, expected):
    assert words(text) == expected


@pytest.mark.parametrize(
    ("prediction", "accepted", "score"),
    [("The Cat.", "cat", 1), ("two", ["2", "two"], 1), ("25", "2.5", 0), ("", "A", 0), ("cat", "cats", 0)],
)
def test_exact_match_forgives_only_form(prediction, accepted, score):
    assert exact_match([prediction], [accepted]) == score


@pytest.mark.parametrize("metric", [cider, exact_match])
def test_every_prediction_needs_a_reference(metric):
    with pytest.raises(ValueError, match="at least one reference"):
        metric(["cat"], [[]])
    with pytest.raises(ValueError, match="shorter"):
        metric(["cat", "dog"], [["cat"]])
