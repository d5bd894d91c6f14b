"""Records in each kind of file that streams read."""

import gzip
import io
import json
import random
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq

WORDS = sorted({word for word in " ".join(topics.values()).split() if word.isascii() and word.isalpha()})


def documents(count, first=0, words=20):
    return [
        {"id": number, "text": " ".join(random.Random(number).choices(WORDS, k=words))}
        for number in range(first, first + count)
    ]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_parquet(rows, rows_per_group=50, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), rows_per_group, **options)
    return sink.getvalue()


def as_tar(members, form=tarfile.PAX_FORMAT):
    """Of pairs of a name and its bytes."""
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w", format=form) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


ENCODERS = {
    "jsonl": as_lines,
    "jsonl.gz": lambda rows: gzip.compress(as_lines(rows)),
    "jsonl.zst": lambda rows: pa.compress(as_lines(rows), "zstd", asbytes=True),
    "parquet": as_parquet,
    "tar": lambda rows: as_tar((f"{row['id']}.json", json.dumps(row).encode()) for row in rows),
}


def write_corpus(folder, counts, kind="jsonl", words=20):
    """A file for each count, of documents that are numbered throughout."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(counts):
        rows = documents(count, sum(counts[:number]), words)
        (folder / f"{number:04}.{kind}").write_bytes(ENCODERS[kind](rows))
    return folder


def upload(folder, bucket):
    """Returns its URL there."""
    for path in filter(Path.is_file, folder.rglob("*")):
        key = str(path.relative_to(folder.parent))
        bucket.server.client().put_object(Bucket=bucket.name, Key=key, Body=path.read_bytes())
    return f"{bucket.url}/{folder.name}"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
