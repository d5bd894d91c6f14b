import math

import pytest

from trainer.run import journal
from trainer.run.journal import EventLog, Follower, Journal, encode_row, read_events, read_history
from trainer.storage import StorageError, open_storage
from trainer.storage.publisher import Publisher


def test_a_follower_gets_each_row_once_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 40)
    storage = open_storage(str(tmp_path))
    publisher = Publisher(storage)
    writer, follower, seen = Journal(publisher, "logs/a"), Follower(storage, "logs"), []
    for number in range(30):
        writer.append({"n": number})
        if number % 4 == 1:
            publisher.flush()
            seen += follower.read()
    publisher.close()

    assert [row["n"] for row in seen] == list(range(30))
    assert len(storage.list("logs")) > 5 and writer.unwritten == 0


def test_history_has_each_step_once_and_forgets_what_was_rewound(tmp_path):
    storage = open_storage(str(tmp_path))
    publisher = Publisher(storage)
    first, second = Journal(publisher, "history/1"), Journal(publisher, "history/2")
    for step in (1, 2, 3, 4):
        first.append({"kind": "train", "step": step, "loss": math.nan})
    second.append({"kind": "rewind", "step": 2})
    for step in (2, 3):
        second.append({"kind": "train", "step": step, "loss": 1})
    publisher.close()

    assert [(row["step"], row["loss"]) for row in read_history(storage)] == [(1, None), (2, 1), (3, 1)]


def test_batches_merge_the_writers_by_time_and_an_error_between_them_loses_no_row(tmp_path, monkeypatch):
    storage = open_storage(str(tmp_path))
    for writer in range(3):
        for segment in range(4):
            times = range(30 * segment + writer, 30 * (segment + 1), 3)
            rows = b"".join(encode_row({"time": time}) for time in times)
            storage.write(f"logs/{writer}/{segment:06d}.jsonl", rows + b'{"torn', durable=False)
    follower, batches, read = Follower(storage, "logs"), [], storage.read

    def refusing(key):
        if key == "logs/1/000002.jsonl":
            raise StorageError("away")
        return read(key)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(storage, "read", refusing)
        for batch in follower.batches_by_time(100):
            batches.append(batch)
    assert batches and max(map(len, batches)) < 10
    assert [row["time"] for rows in (*batches, follower.read_by_time()) for row in rows] == list(range(120))
    assert follower.read_by_time() == []


def test_an_event_holds_no_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    publisher = Publisher(storage := open_storage(str(tmp_path)))
    EventLog(publisher).record("sink-error", "hunter2 was refused", causes=[{"login": "me:hunter2"}], step=3)
    publisher.close()
    (event,) = read_events(storage)
    assert (event["message"], event["causes"], event["step"]) == ("*** was refused", [{"login": "me:***"}], 3)
    assert capsys.readouterr().out == "*** was refused\n"
