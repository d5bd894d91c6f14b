import contextlib

from tests.support.runs import wait_until
from trainer.storage import open_storage
from trainer.storage import publisher as publishing
from trainer.storage.pace import BURST, Pace
from trainer.storage.publisher import Publisher


def written_at(pace, changes):
    """The seconds at which a key that changes at those is written."""
    times = []
    for now in changes:
        if pace.allows_any(["key"], now):
            pace.wrote(["key"], now)
            times.append(now)
    return times


def test_a_steady_stream_slows_to_one_write_a_period_and_a_rested_one_is_prompt_again():
    pace = Pace(10)
    assert written_at(pace, range(45)) == [0, 1, 2, 3, 4, 10, 20, 30, 40]
    assert written_at(pace, range(100, 100 + BURST)) == list(range(100, 100 + BURST))


def test_a_key_that_was_taken_along_never_waits_longer_than_a_period():
    pace = Pace(10)
    for now in range(100):
        pace.wrote(["key"], now)
    assert pace.allows_any(["key"], 99 + 10)


def test_in_a_bucket_news_and_the_end_bring_out_what_was_held_back(moto_bucket, monkeypatch):
    monkeypatch.setattr(publishing, "PERIOD_SECONDS", 0.01)
    storage, written = open_storage(moto_bucket.url), []
    monkeypatch.setattr(type(storage), "refresh_seconds", 3600.0)

    def change(key, value):
        publisher.publish(key, lambda: bytes([value]), lambda: written.append((key, value)))

    with contextlib.closing(Publisher(storage)) as publisher:
        for value in range(BURST):
            change("progress", value)
            wait_until(lambda value=value: ("progress", value) in written, "a write")
        change("progress", 100)
        change("event", 1)
        wait_until(lambda: {("event", 1), ("progress", 100)} <= set(written), "the event and the progress")
        assert storage.read("progress") == bytes([100])
        change("progress", 200)
    assert storage.read("progress") == bytes([200])
