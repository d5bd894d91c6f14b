"""Turns documents into files of tokens, in parts that all workers share and later runs reuse."""

import functools
import itertools
import json
import secrets
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainer.errors import ConfigError
from trainer.streaming import settings
from trainer.streaming.files.listing import kind_of, name_of
from trainer.streaming.files.outages import beat
from trainer.streaming.files.reading import File
from trainer.streaming.formats.arrays import Array
from trainer.streaming.formats.records import RecordBlock
from trainer.streaming.preparation.index import RecordIndex
from trainer.streaming.preparation.sharing import Prepared, in_parts

_FORMAT = 1
_CHARACTERS_AT_ONCE = 2**20
_TOKENS_PER_FILE = 2**22
_PROBE = "A probe of 1,024 «tokens»,\n\twith  spaces, CAPITALS and 言葉."


def tokenized(index: RecordIndex, tokenizer: Any, column: str) -> tuple[list[Array], list[int]]:
    """The documents' tokens in order, and each array's checksum."""
    prepared, encoder = Prepared("tokens"), _Encoder(tokenizer)

    def write(name: str, blocks: Sequence[RecordBlock]) -> list[tuple[str, str, int, int]]:
        written: list[tuple[str, str, int, int]] = []
        for tokens in _in_files(encoder.encode(_documents(blocks, column))):
            data = tokens.tobytes()
            key = f"{name}/{len(written)}-{(checksum := zlib.crc32(data)):08x}.bin"
            prepared.put(key, data)
            written.append((key, tokens.dtype.str, len(tokens), checksum))
        return written

    jobs, names = {}, []
    for part in in_parts([index.block(n) for n in range(len(index.sizes))], lambda block: block.size):
        # A scan's checksums vouch for the content, and so copies of a file share their tokens.
        contents = [[one.span, one.file if kind_of(one.file) == "parquet" else None] for one in part]
        names.append(name := name_of(_FORMAT, encoder.name, column, contents))
        jobs[name] = functools.partial(write, name, part)
    # One at a time, since a fast tokenizer takes all cores.
    results = dict(zip(jobs, prepared.results(jobs, "Tokenising", threads=1), strict=True))
    files = [one for name in names for one in results[name]]
    arrays = [
        Array(File(f"{prepared.url}/{key}", count * np.dtype(dtype).itemsize, ""), 0, dtype, count)
        for key, dtype, count, _ in files
    ]
    return arrays, [checksum for *_, checksum in files]


class _Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if not (tokenizer is None or callable(tokenizer)):
            raise ConfigError(
                "Tokens needs a tokenizer of transformers, its name, or a function from text to numbers, "
                f"but got a {type(tokenizer).__name__}."
            )
        self._tokenizer = tokenizer
        self.name = name_of(self._rules(), self._ids_of([_PROBE])) if tokenizer is not None else ""

    def encode(self, documents: Iterator[tuple[Any, str]]) -> Iterator[np.ndarray]:
        batch: list[str] = []
        characters = 0
        for document, place in documents:
            if isinstance(document, list) or self._tokenizer is None:
                yield from (_numbers(ids, "the tokenizer") for ids in self._ids_of(batch))
                yield _numbers(document, place)
                batch.clear()
            elif text := _text(document, place):
                batch.append(text)
                if (characters := characters + len(text)) >= _CHARACTERS_AT_ONCE:
                    yield from (_numbers(ids, "the tokenizer") for ids in self._ids_of(batch))
                    batch, characters = [], 0
        yield from (_numbers(ids, "the tokenizer") for ids in self._ids_of(batch))

    def _ids_of(self, texts: list[str]) -> list[list[int]]:
        beat()
        if not texts or not hasattr(self._tokenizer, "eos_token_id"):
            return [np.asarray(list(self._tokenizer(text))).tolist() for text in texts]
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        encoded = self._tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return [ids if ids[-1:] == end else ids + end for ids in encoded]

    def _rules(self) -> Any:
        """All that decides its tokens. Nothing tells that of a function, but for the code that holds it."""
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):
            rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
            return json.dumps(rules, sort_keys=True), self._tokenizer.split_special_tokens
        return _this_code()


def _this_code() -> Any:
    if (submission := settings.current().submission) is None:
        return secrets.token_hex()
    record = submission.record
    return submission.run.url, record.code.digest if record.code else record.time, submission.task_config.args


def _documents(blocks: Sequence[RecordBlock], column: str) -> Iterator[tuple[Any, str]]:
    for block in blocks:
        for position, record in enumerate(block.unpack()):
            yield record[column], f"'{column}' in {block.place(position)}"


def _text(document: Any, place: str) -> str:
    try:
        if isinstance(document, bytes):
            return document.decode("utf-8-sig")
        if isinstance(document, str):
            document.encode()  # JSON can spell half of a character, which tokenizers refuse.
            return document
    except UnicodeError as error:
        raise ConfigError(f"The {place} is not valid Unicode: {error}") from None
    raise ConfigError(f"The {place} must be text, but is {document!r:.40}.")


def _numbers(ids: Any, origin: str) -> np.ndarray:
    if isinstance(ids, str | bytes):
        raise ConfigError(f"The {origin} is text, so Tokens needs a tokenizer.")
    is_whole = isinstance(ids, list) and set(map(type, ids)) <= {int}
    if is_whole and 0 <= min(ids, default=0) <= max(ids, default=0) < 2**32:
        return np.array(ids, "<u4")
    raise ConfigError(f"Expected text or token numbers from {origin}, but got {ids!r:.60}.")


def _in_files(documents: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    count = 0
    for document in itertools.chain(documents, [None]):
        if document is not None:
            held.append(document)
            count += len(document)
        if count and (document is None or count >= _TOKENS_PER_FILE):
            tokens = np.concatenate(held)
            yield tokens.astype("<u2") if tokens.max() < 2**16 else tokens
            held, count = [], 0
