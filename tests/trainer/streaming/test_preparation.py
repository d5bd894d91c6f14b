"""Indexing and tokenising are shared, resume, and serve later runs."""

import threading
from collections import Counter

import pytest

from tests.support.corpora import documents, write_corpus
from trainer import Shards
from trainer.streaming.formats import sequential
from trainer.streaming.preparation import sharing
from trainer.streaming.preparation.sharing import Prepared
from trainer.streaming.stream import content_of


def test_workers_split_the_parts_and_each_gets_all_results():
    done, results, together = Counter(), [], threading.Barrier(3, timeout=60)

    def job(number):
        done[number] += 1
        if number < 3:
            together.wait()  # Only three workers at once get past this.
        return number**2

    jobs = {f"job{number}": lambda number=number: job(number) for number in range(12)}
    workers = [
        threading.Thread(target=lambda: results.append(Prepared("squares").results(jobs, "Squaring", 1)))
        for _ in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == [[number**2 for number in range(12)]] * 3
    assert done == Counter(range(12))


def test_an_interrupted_preparation_keeps_its_parts_and_a_dead_workers_claim_is_taken_over(monkeypatch):
    monkeypatch.setattr(sharing, "SILENCE", 0.1)
    with pytest.raises(ZeroDivisionError):
        Prepared("parts").results({"a": lambda: 1, "b": lambda: 1 / 0}, "Working", 1)
    Prepared("parts").put("claims/b", b"of a worker that has died")
    assert Prepared("parts").results({"a": pytest.fail, "b": lambda: 2}, "Working", 1) == [1, 2]


def test_a_file_is_scanned_once_for_all_later_readers(tmp_path, monkeypatch):
    scanned, scan = [], sequential.scan
    monkeypatch.setattr(sharing, "SMALLEST_PART", 1)
    monkeypatch.setattr(sequential, "scan", lambda file, size: scanned.append(file.url) or scan(file, size))
    folder = write_corpus(tmp_path / "data", [5, 5])
    assert len(Shards(folder)) == len(Shards(folder, columns=["id"])) == 10 and len(scanned) == 2

    (folder / "more.jsonl").write_text('{"id": 10}')
    assert list(Shards(folder)) == [*documents(10), {"id": 10}]
    assert scanned[2:] == [str(folder / "more.jsonl")]


def test_an_index_tells_content_and_not_place(tmp_path):
    def digest_of(folder):
        return content_of(Shards(folder)).index.digest

    first, copy = (write_corpus(tmp_path / name, [90, 40]) for name in ("first", "copy"))
    assert digest_of(first) == digest_of(copy)
    (copy / "0001.jsonl").write_text((copy / "0001.jsonl").read_text().replace("a", "b", 1))
    assert digest_of(first) != digest_of(copy)
