"""JSON Lines and plain text. Each record comes with its checksum and the byte at which it ends."""

import codecs
import io
import json
import zlib
from collections.abc import Iterator

from trainer.streaming.formats.blocks import Record

LONGEST_LINE = 256 * 2**20
TEXT_PIECE = 2**20
"""A longer text file is cut into records of about this size, at line ends."""
_PADDING = "\ufeff\x1a \t\r\n"
"""Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z."""


def is_utf16(stream: io.BufferedReader) -> bool:
    return stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def json_records(stream: io.BufferedReader) -> Iterator[tuple[Record, int, int]]:
    for number, line, checksum, end in _lines(stream):
        if not (line := line.strip(_PADDING)):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            advice = ". Write each object on one line, with no list around them" * (line in "[{")
            raise ValueError(f"line {number} is not valid JSON ({cause}){advice}") from None
        if not isinstance(record, dict):
            raise ValueError(f"line {number} holds a {type(record).__name__}, and not one JSON object")
        yield record, checksum, end


def text_records(stream: io.BufferedReader) -> Iterator[tuple[Record, int, int]]:
    piece: list[str] = []
    start = end = 0

    def taken() -> Iterator[tuple[Record, int, int]]:
        text = "".join(piece).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        piece.clear()
        if text.strip(_PADDING):
            yield {"text": text}, zlib.crc32(text.encode()), end

    for _, line, _, end in _lines(stream):
        piece.append(line)
        if end - start >= TEXT_PIECE:
            yield from taken()
            start = end
    yield from taken()


def _lines(stream: io.BufferedReader) -> Iterator[tuple[int, str, int, int]]:
    encoding = "utf-16" if is_utf16(stream) else "utf-8"
    # Bad bytes pass here and fail below, where their line is known.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
    number = end = 0
    while line := text.readline(LONGEST_LINE):
        number += 1
        try:
            data = line.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"line {number} is not UTF-8, at column {error.start + 1}") from None
        if len(line) == LONGEST_LINE:
            raise ValueError(f"line {number} is longer than {LONGEST_LINE >> 20} MiB")
        end += len(data)
        yield number, line, zlib.crc32(data), end
