"""Each kind of file gives its records, however it was saved, or an error that says where."""

import codecs
import datetime
import decimal
import gzip
import io
import json
import re
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.corpora import ENCODERS, as_lines, as_parquet, as_tar, documents, write_corpus
from trainer import Shards
from trainer.errors import ConfigError

ROWS = [*documents(120), {"id": 120, "text": "naïve\u2028 言葉\x85 \U0001f600"}]
LINES = as_lines(ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data)
        return list(Shards(tmp_path / name, **options))

    return read


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
def test_uneven_and_empty_files_give_each_record_in_order(tmp_path, kind):
    folder = write_corpus(tmp_path / "data", [130, 0, 1, 260], kind)
    (folder / f"9999.{kind}").touch()
    shards = Shards(folder)
    assert list(shards) == documents(391)
    assert shards[-1] == shards[390] and shards.__getitems__([300, 2]) == [
        *documents(1, 300),
        *documents(1, 2),
    ]
    with pytest.raises(IndexError):
        shards[391]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.jsonl", codecs.BOM_UTF8 + LINES),
        ("windows.jsonl", LINES.replace(b"\n", b"\r\n")),
        ("mac.jsonl", LINES.replace(b"\n", b"\r")),
        ("blank.jsonl", b"\n \n" + LINES.replace(b"\n", b"\n\t\r\n\n")),
        ("unended.JSONL", LINES.rstrip()),
        ("joined.json", LINES.replace(b"\n", b"\n" + codecs.BOM_UTF8)),
        ("powershell.ndjson", LINES.decode().replace("\n", "\r\n").encode("utf-16")),
        ("members.jsonl.gz", gzip.compress(LINES[:1000]) + gzip.compress(LINES[1000:])),
        ("plain.parquet", as_parquet(ROWS, 1, compression="none", use_dictionary=False)),
        ("zstd.parquet", as_parquet(ROWS, 1000, compression="zstd", write_page_checksum=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, data):
    assert read(name, data) == ROWS


def test_json_is_read_as_python_reads_it(read):
    rows = [{"half": "\ud83d"}, {"numbers": [10**40, -0.0, 0.1 + 0.2, 5e-324, float("inf"), 1.0, True, None]}]
    assert repr(read("a.jsonl", "\n".join(map(json.dumps, rows)).encode())) == repr(rows)


def test_parquet_keeps_its_types(read):
    rows = [
        {"when": datetime.datetime(2020, 1, 2), "price": decimal.Decimal("1.50"), "name": "a"},
        {"when": None, "price": None, "name": None},
    ]
    rows = [row | {"image": {"bytes": b"\xff{", "path": None}, "tags": ["x", "é"]} for row in rows]
    assert read("typed.parquet", as_parquet(rows)) == rows


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_columns_narrow_a_record_and_a_missing_one_is_named(read, kind):
    assert read(f"a.{kind}", ENCODERS[kind](ROWS), columns=["id"]) == [{"id": n} for n in range(121)]
    with pytest.raises(ConfigError, match=rf"no 'body' in record 1 of .*b\.{kind}, which has id, text"):
        read(f"b.{kind}", ENCODERS[kind](ROWS), columns="body")


def test_a_long_text_file_is_cut_at_line_ends_and_loses_nothing(read, monkeypatch):
    monkeypatch.setattr("trainer.streaming.formats.lines.TEXT_PIECE", 3000)
    text = "".join(f"{row['text']}\n" for row in ROWS)
    pieces = [one["text"] for one in read("book.txt", codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())]
    assert len(pieces) > 3 and "".join(pieces) == text and all(one.endswith("\n") for one in pieces)


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_tar_members_with_one_stem_are_one_record(read, form, pack):
    keys = [f"{'long/' * 25}é{number}" for number in range(20)]
    files = {"JPG": b"\0" * 1024, "seg.png": b"", "cls": b"7"}
    members = [(f"{key}.{extension}", data) for key in keys for extension, data in files.items()]
    data = as_tar([("LICENSE", b"-"), *members[:30], ("._0.jpg", b"-")], form) + as_tar(members[30:], form)
    expected = [{"__key__": key, "jpg": b"\0" * 1024, "seg.png": b"", "cls": b"7"} for key in keys]
    assert read("a.tar" if pack is bytes else "a.tgz", pack(data)) == expected


def with_a_damaged_page():
    data = bytearray(as_parquet(ROWS, write_page_checksum=True))
    column = pq.read_metadata(pa.BufferReader(bytes(data))).row_group(1).column(1)
    data[column.dictionary_page_offset + 200] ^= 1
    return bytes(data)


def with_a_link():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        link = tarfile.TarInfo("a.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "b.jpg"
        archive.addfile(link)
    return sink.getvalue()


TAR = as_tar([(f"{number}.txt", b"x" * 600) for number in range(4)], tarfile.USTAR_FORMAT)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("cut.jsonl", b"\n" + LINES[:-9], "line 122 is not"),
        ("list.jsonl", LINES + b"[1]\n", "line 122 holds a list"),
        ("two.jsonl", b'{"a": 1}{"a": 2}', "line 1 is not valid JSON"),
        ("pretty.json", b'[\n{"a": 1}\n]', "line 1 .* each object on one line"),
        ("latin.jsonl", '{}\n{"text": "é"}'.encode("cp1252"), "line 2 is not UTF-8, at its byte 11"),
        ("deep.jsonl", b"[" * 10**5, "line 1 is nested too deeply"),
        ("cut.jsonl.gz", gzip.compress(LINES)[:-20], "cannot be unpacked beyond byte"),
        ("cut.jsonl.zst", ENCODERS["jsonl.zst"](ROWS)[:-20], "cannot be unpacked beyond byte"),
        ("cut.parquet", as_parquet(ROWS)[:-20], "is cut off"),
        ("page.parquet", with_a_damaged_page(), "row group 1 cannot be read"),
        ("header.tar", TAR[:1536] + b"?" + TAR[1537:], "no tar header at byte 1536"),
        ("cut.tar", TAR[:2100], "ends within the member at byte 1536"),
        ("short.tar", TAR[:3072], "cut off at byte 3072"),
        ("apart.tar", as_tar([("a.x", b""), ("b.x", b""), ("a.y", b"")]), "a.y, at byte 1024, is apart"),
        ("link.tar", with_a_link(), "a.jpg, at byte 0, is a link"),
        ("table.csv", b"a,b\n", "is no kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-9:] else "",
)
def test_damage_is_an_error_with_the_file_and_the_place(read, name, data, message):
    with pytest.raises(ConfigError, match=f"{re.escape(name)}.*{message}"):
        read(name, data)


def test_an_error_in_the_transform_names_its_record(read):
    with pytest.raises(ZeroDivisionError) as caught:
        read("a.jsonl", LINES, transform=lambda record: 1 / (record["id"] - 99))
    assert re.fullmatch(r"That is record 100 of .*a\.jsonl\.", *caught.value.__notes__)
