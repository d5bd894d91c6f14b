"""The same documents of about 1 kB in a bucket, in each format."""

import io
import json
import tarfile
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RECORDS_PER_FILE, ROWS_PER_GROUP, WORDS = 20_000, 2_000, 170


def upload(bucket, folder, files, kind):
    """Returns the URL of the files' folder."""
    words = np.array(" ".join(topics.values()).split(), object)
    for number in range(files):
        texts = np.random.RandomState(number).choice(words, (RECORDS_PER_FILE, WORDS))
        rows = [{"id": number * len(texts) + row, "text": " ".join(text)} for row, text in enumerate(texts)]
        WRITERS[kind](rows, sink := io.BytesIO())
        key = f"{folder}/{kind}/{number:04}.{kind}"
        bucket.server.client().put_object(Bucket=bucket.name, Key=key, Body=sink.getvalue())
    return f"{bucket.url}/{folder}/{kind}"


def as_tar(rows, sink):
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row in rows:
            for extension, data in (("cls", str(row["id"]).encode()), ("txt", row["text"].encode())):
                member = tarfile.TarInfo(f"{row['id']:09}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


WRITERS = {
    "parquet": lambda rows, sink: pq.write_table(pa.Table.from_pylist(rows), sink, ROWS_PER_GROUP),
    "jsonl": lambda rows, sink: sink.writelines(f"{json.dumps(row)}\n".encode() for row in rows),
    "tar": as_tar,
}
