import random

import pytest

from trainer.text import decode

WORDS = [
    "Café",
    "Zürich",
    "a.png",
    "€5",
    "“q”",
    "日本語",
    "😀",
    "Привет",
    "™",
    "+AGE-",
    "~{a~}",
    "# coding: latin-1",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_short_and_odd_text_comes_back_exactly(encoding):
    chance = random.Random(0)
    for _ in range(100):
        words = chance.choices(WORDS, k=chance.choice([1, 2, 30]))
        data = ("image,caption\r\n" + ",".join(words)).encode(encoding, "ignore")
        assert decode(data, otherwise="cp1252") == data.decode(encoding)


def test_one_stray_byte_does_not_change_how_the_rest_is_read():
    data = "# Zürich\n".encode("cp1252") + "city: Zürich".encode()
    assert decode(data, errors="replace") == "# Z\ufffdrich\ncity: Zürich"


def test_an_accent_far_into_a_file_still_decides():
    text = "a.png,a cat\n" * 50_000 + "b.png,Café"
    assert (
        decode(text.encode("cp1252"), otherwise="cp1252") == decode(text.encode(), otherwise="cp1252") == text
    )
    assert decode(b"") == ""
