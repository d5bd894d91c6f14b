import math

from trainer.run import journal
from trainer.run.journal import Follower, Journal, read_history
from trainer.storage import open_storage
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
