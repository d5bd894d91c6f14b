import numpy as np
import pytest
import torch

from tests.support.corpora import as_lines, documents, write_corpus
from tests.support.language_models import byte_tokenizer
from trainer import Tokens
from trainer.errors import ConfigError
from trainer.streaming.preparation import sharing, tokenizing

NUMBERS = np.random.RandomState(0).randint(0, 60_000, 9001)


def packed(numbers, length):
    return [list(numbers[start : start + length]) for start in range(0, len(numbers) - length + 1, length)]


def rows_of(tokens):
    assert tokens[0].dtype == torch.int64
    return [row.tolist() for row in tokens]


@pytest.mark.parametrize("kind", ["jsonl.zst", "parquet"])
def test_documents_are_joined_by_the_end_token_and_cut_into_sequences(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sharing, "SMALLEST_PART", 5000)
    monkeypatch.setattr(tokenizing, "_TOKENS_PER_FILE", 3000)
    tokenizer = byte_tokenizer()
    expected = [one for row in documents(131) for one in (*tokenizer(row["text"])["input_ids"], 256)]
    folder = write_corpus(tmp_path / "data", [70, 0, 1, 60], kind)
    assert rows_of(Tokens(folder, 100, tokenizer)) == packed(expected, 100)


def test_tokens_serve_later_runs_of_any_length_but_not_another_tokenizer(tmp_path, monkeypatch):
    folder, other = write_corpus(tmp_path / "data", [30]), byte_tokenizer()
    other.add_tokens(["the"])
    first = rows_of(Tokens(folder, 10, byte_tokenizer()))
    assert rows_of(Tokens(folder, 10, other)) != first
    monkeypatch.setattr(tokenizing, "_documents", pytest.fail)
    assert rows_of(Tokens(folder, 20, byte_tokenizer()))[0] == first[0] + first[1]


def test_a_function_tokenises_and_a_column_of_numbers_needs_none(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(as_lines([{"body": "abc", "ids": [70_000, 1, 2]}] * 3))
    assert rows_of(Tokens(path, 4, str.encode, "body")) == packed(b"abc" * 3, 4)
    assert rows_of(Tokens(path, 4, lambda text: text.upper().encode(), "body")) == packed(b"ABC" * 3, 4)
    assert rows_of(Tokens(path, 4, column="ids")) == packed([70_000, 1, 2] * 3, 4)


def test_ready_tokens_are_one_row_across_files(tmp_path):
    (folder := tmp_path / "data").mkdir()
    NUMBERS[:3000].astype("<u2").tofile(folder / "0.bin")
    (folder / "1.bin").touch()
    np.save(folder / "2.npy", NUMBERS[3000:6000].astype(">i4").reshape(30, 100))
    header = np.array([20240520, 1, 3001, *[0] * 253], "<i4")
    (folder / "3.bin").write_bytes(header.tobytes() + NUMBERS[6000:].astype("<u2").tobytes())
    assert rows_of(Tokens(folder, 77)) == packed(NUMBERS, 77)


def test_wider_tokens_are_not_misread(tmp_path):
    NUMBERS.astype("<u4").tofile(path := tmp_path / "wide.bin")
    with pytest.raises(ConfigError, match="dtype='uint32'"):
        len(Tokens(path, 8))
    assert rows_of(Tokens(path, 8, dtype="uint32")) == packed(NUMBERS, 8)


def test_a_split_shares_no_sequence(tmp_path):
    np.save(path := tmp_path / "a.npy", NUMBERS)
    most, rest = Tokens(path, 9).split(0.1)
    assert (len(most), len(rest)) == (900, 100) and rows_of(most) + rows_of(rest) == packed(NUMBERS, 9)


@pytest.mark.parametrize(
    ("rows", "tokenizer", "message"),
    [
        ([{"text": "abcdefgh"}], None, "is text, so Tokens needs a tokenizer"),
        ([{"text": "abcdefgh"}, {"text": None}], str.encode, "record 2 of .* must be text, but is None"),
        ([{"text": "abcdefgh"}, {"body": "a"}], str.encode, "no 'text' in record 2 of"),
        ([{"text": "abc"}], str.encode, "has 3 tokens, too few for one sequence of 8"),
        ([{"text": "a b"}], str.split, "token numbers from the tokenizer"),
        ([{"text": [1, -1]}], None, "token numbers from 'text' in record 1"),
    ],
)
def test_what_cannot_be_tokenised_is_named(tmp_path, rows, tokenizer, message):
    (path := tmp_path / "a.jsonl").write_bytes(as_lines(rows))
    with pytest.raises(ConfigError, match=message):
        len(Tokens(path, 8, tokenizer))
