"""Which files a pattern names, in a folder and in a bucket alike."""

import os

import pytest

from tests.support.corpora import as_lines, upload
from trainer import Shards
from trainer.errors import ConfigError

NAMES = ["00.jsonl", "01.jsonl", "10.jsonl", "a [1]+%é.jsonl", "more/deep/2.jsonl", "more/3.jsonl"]


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path):
    folder = tmp_path / "data"
    for name in [*NAMES, ".hidden/4.jsonl", "more/README.md", "more/info.json"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_lines([{"name": name}]))
    return folder if request.param == "folder" else upload(folder, request.getfixturevalue("moto_bucket"))


def test_a_pattern_follows_a_shells_rules(root, caplog):
    expected = {
        "": sorted(NAMES),
        "more/": ["more/3.jsonl", "more/deep/2.jsonl"],
        "*.jsonl": NAMES[:4],
        "**/?.jsonl": ["more/3.jsonl", "more/deep/2.jsonl"],
        "[01]0.jsonl": ["00.jsonl", "10.jsonl"],
        "{00..01}.jsonl": ["00.jsonl", "01.jsonl"],
        "{10,more/3}.jsonl": ["10.jsonl", "more/3.jsonl"],
        "a [1]+%é.jsonl": ["a [1]+%é.jsonl"],
    }
    assert {pattern: [one["name"] for one in Shards(f"{root}/{pattern}")] for pattern in expected} == expected
    assert "skipped 2 files that do not look like data" in caplog.text
    assert len(Shards([f"{root}/0*", f"{root}/*0.jsonl"])) == 3


def test_a_missing_file_is_named(root):
    for pattern, message in {
        "{00..02}.jsonl": "No file matches .*/02.jsonl",
        "*.parquet": r"No file matches .*\*.parquet",
        "mor": "No file matches .*/mor",
        "{0..9999999999}.jsonl": "more than 1,000,000 files",
    }.items():
        with pytest.raises(ConfigError, match=message):
            len(Shards(f"{root}/{pattern}"))


def test_a_missing_bucket_and_another_scheme_are_named(moto_bucket):
    with pytest.raises(ConfigError, match=r"cannot be found.*absent"):
        len(Shards("s3://absent/data"))
    with pytest.raises(ConfigError, match="s3://"):
        Shards("https://example.invalid/data.jsonl")


def test_a_file_that_changes_after_its_listing_is_named(root, request):
    shards, data = Shards(f"{root}/0*"), as_lines([{"name": "xx.jsonl"}])
    assert len(shards) == 2
    if isinstance(root, str):
        bucket = request.getfixturevalue("moto_bucket")
        bucket.server.client().put_object(Bucket=bucket.name, Key="data/01.jsonl", Body=data)
    else:
        (root / "01.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=r"data/01\.jsonl has changed"):
        shards[1]
    assert Shards(f"{root}/0*")[1] == {"name": "xx.jsonl"}


def test_a_rewrite_that_keeps_the_size_and_the_time_is_read_anew_but_a_chmod_disturbs_no_reader(tmp_path):
    for label in (1, 2):
        (path := tmp_path / "a.jsonl").write_bytes(as_lines([{"label": label}]))
        os.utime(path, (0, 0))
        assert len(shards := Shards(path)) == 1
        path.chmod(0o600)
        assert list(shards) == [{"label": label}]


def test_texts_are_not_taken_for_notes_on_a_smaller_file(tmp_path):
    (tmp_path / "book.txt").write_text("word " * 100)
    (tmp_path / "metadata.jsonl").write_text('{"text": "about the book"}')
    with pytest.raises(ConfigError, match=r"both .*book\.txt and .*metadata\.jsonl"):
        len(Shards(tmp_path))
