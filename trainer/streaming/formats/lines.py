"""JSON Lines and plain text. Each record comes with its checksum and the byte at which it ends."""

import codecs
import io
import json
import zlib
from collections.abc import Iterator

from trainer.streaming.formats.blocks import Json, Record, parsed

LONGEST_LINE = 256 * 2**20
TEXT_PIECE = 2**20
"""A longer text file is cut into records of about this size, at line ends."""
_CHUNK = 2**20
_PADDING = codecs.BOM_UTF8 + b"\x1a \t\r\n"
"""Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z."""


def is_utf16(stream: io.BufferedReader) -> bool:
    return stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def json_records(stream: io.BufferedReader, *, check: bool) -> Iterator[tuple[Json, int, int]]:
    end = 0
    for number, line in enumerate(_lines(stream), start=1):
        end += len(line)
        if text := line.strip(_PADDING):
            if check:
                _check_json(text, number)
            yield Json(text), zlib.crc32(text), end


def text_records(stream: io.BufferedReader) -> Iterator[tuple[Record, int, int]]:
    piece: list[str] = []
    start = end = 0

    def taken() -> Iterator[tuple[Record, int, int]]:
        text = "".join(piece).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        piece.clear()
        if text.strip():
            yield {"text": text}, zlib.crc32(text.encode()), end

    for number, line in enumerate(_lines(stream), start=1):
        piece.append(_decoded(line, number))
        if (end := end + len(line)) - start >= TEXT_PIECE:
            yield from taken()
            start = end
    yield from taken()


def _check_json(text: bytes, number: int) -> None:
    try:
        record = parsed(text)
    except UnicodeDecodeError as error:
        raise _not_utf8(error, number) from None
    except json.JSONDecodeError as error:
        advice = ". Write each object on one line, with no list around them" * (text in b"[{")
        raise ValueError(
            f"line {number} is not valid JSON ({error.msg}: column {error.colno}){advice}"
        ) from None
    except RecursionError:
        raise ValueError(f"line {number} is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"line {number} holds a {type(record).__name__}, and not one JSON object")


def _decoded(line: bytes, number: int) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise _not_utf8(error, number) from None


def _not_utf8(error: UnicodeDecodeError, number: int) -> ValueError:
    return ValueError(f"line {number} is not UTF-8, at its byte {error.start + 1}")


def _lines(stream: io.BufferedReader) -> Iterator[bytes]:
    """With their ends, of any kind."""
    chunks = iter(lambda: stream.read(_CHUNK), b"")
    if is_utf16(stream):
        chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16"))
    unfinished: list[bytes] = []
    for chunk in chunks:
        unfinished.append(chunk)
        if b"\n" in chunk or b"\r" in chunk:
            *lines, last = b"".join(unfinished).splitlines(keepends=True)
            unfinished = [last]
            yield from lines
        elif sum(map(len, unfinished)) > LONGEST_LINE:
            raise ValueError(f"a line is longer than {LONGEST_LINE >> 20} MiB")
    yield from b"".join(unfinished).splitlines(keepends=True)
