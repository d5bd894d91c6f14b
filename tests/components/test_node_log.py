import io
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from components import node_log
from components.node_log import NodeLog
from tests.support.runs import LAUNCH, PATIENCE, wait_until
from tests.support.written_runs import new_submission
from trainer.run.journal import Follower, Journal, encode_row
from trainer.storage import StorageError, open_storage
from trainer.storage.publisher import Publisher


def test_with_the_store_away_a_log_is_bounded_and_counts_its_gap_and_history_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(node_log, "BACKLOG_BYTES", 2**17)
    (obstacle := tmp_path / "logs").write_text("a file in the folder's place")
    publisher = Publisher(storage := open_storage(str(tmp_path)))
    lines = [f"{number} {'x' * 4000}" for number in range(2000)]
    with Path(os.devnull).open("w") as echo:
        log, history = NodeLog(publisher, 1, "a", echo), Journal(publisher, "history/1")
        tracemalloc.start()
        try:
            for number, line in enumerate(lines):
                log.write("node0/0", line)
                if number % 100 == 0:
                    with pytest.raises(StorageError):
                        publisher.flush()
            assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
        finally:
            tracemalloc.stop()
        for line in lines[:200]:
            history.append({"text": line})
        obstacle.unlink()
        publisher.flush()
        rows = (follower := Follower(storage, "logs")).read_by_time()
        log.write("node0/0", "y" * (node_log.LONGEST_TEXT + 5))
        publisher.close()

    ((at, gap),) = ((at, row) for at, row in enumerate(rows) if "dropped" in row)
    assert [row["text"] for row in rows if row is not gap] == lines[:at] + lines[at + gap["dropped"] :]
    assert f"{gap['dropped']} lines" in gap["text"] and rows[-1]["text"] == lines[-1]
    assert [row["text"].lstrip("y") for row in follower.read()] == [" [5 characters were dropped]"]
    assert [row["text"] for row in Follower(storage, "history").read()] == lines[:200]


def test_an_output_that_nobody_reads_holds_up_nothing_and_later_counts_its_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(node_log, "BACKLOG_BYTES", 2**16)
    reader, writer = os.pipe()
    publisher = Publisher(open_storage(str(tmp_path)))
    with os.fdopen(reader) as output, os.fdopen(writer, "w") as echo:
        log = NodeLog(publisher, 1, "a", echo)
        for number in range(1000):
            log.write("node0", f"{'x' * 1000} {number}")
        accounted = gaps = 0
        while accounted < 1000:
            if gap := re.match(r"\[(\d+) lines were dropped", line := output.readline()):
                accounted, gaps = accounted + int(gap[1]), gaps + 1
            else:
                assert line.endswith(f" {accounted}\n")
                accounted += 1
    publisher.close()
    assert gaps and accounted == 1000


def test_the_echo_may_be_a_stream_in_memory(tmp_path):
    publisher = Publisher(open_storage(str(tmp_path)))
    NodeLog(publisher, 1, "a", echo := io.StringIO()).write("node0", "hello")
    wait_until(lambda: echo.getvalue() == "[node0] hello\n", "the line")
    publisher.close()


TALKATIVE = """
class Talkative(Probe):
    def after_step(self, step):
        super().after_step(step)
        print("x" * 20_000)
        if step == 7 and self.claim(0, {}):
            secrets = [os.environ[name] for name in ("PRIVATE_KEY", "HF_TOKEN", "DB_PASSWORD")]
            print(*secrets, secrets, sep="\\n")
            raise OSError(f"refused {secrets[1].strip()} and {secrets!r}")
"""


@pytest.mark.services
def test_an_agent_with_a_full_stdout_trains_to_the_end_and_stores_no_secret(make_run, monkeypatch):
    run = make_run(task="probe.py:Talkative")
    run.append_to_task(TALKATIVE)
    secrets = {
        "PRIVATE_KEY": "-- KEY --\nMIIEvQIB\nZw==\n",
        "HF_TOKEN": "hf_01234\n",
        "DB_PASSWORD": "hunter2",
    }
    for name, value in (secrets | {"LAUNCHER_ADDRESS": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    # A submit whose scheduler starts no node, so that the test can give the agent its pipe.
    submit = (
        "from launcher.schedulers.local.scheduler import LocalScheduler as scheduler;"
        "from launcher.schedulers.base import JobState;"
        "scheduler.submit = lambda *_: {}; scheduler.status = lambda *_: JobState(True);"
        "from launcher.cli import main; main()"
    )
    subprocess.run([sys.executable, "-c", submit, "submit", run.path, "--detach"], check=True)
    agent = [sys.executable, "-P", "-m", "components.agent", run.folder.url, "1"]
    with run.spawn(agent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout as pipe:
        run.finish()
        assert 0 < pipe.read().count(b"x" * 20_000) < run.steps  # The pipe was full.

    run.assert_ended_as_if_undisturbed()
    assert run.launcher("logs").stdout.count("x" * 20_000) >= run.steps
    assert "refused *** and" in run.events("crash")[0]["message"]
    stored = b"".join(run.folder.storage.read(entry.key) for entry in run.folder.storage.list())
    assert [part for part in (b"MIIEvQIB", b"Zw==", b"hf_01234", b"hunter2") if part in stored] == []


@pytest.mark.services
def test_logs_prints_100_mb_in_little_memory(tmp_path):
    submission, count = new_submission(tmp_path), 0
    for segment in range(800):
        for node in "ab":
            rows = [{"time": segment * 200 + n, "source": node, "text": "x" * 270} for n in range(200)]
            key = f"logs/000001/{node}/{segment:06d}.jsonl"
            submission.run.storage.write(key, b"".join(map(encode_row, rows)), durable=False)
            count += len(rows)
    # From a small parent, since a child's peak starts at the size of the process that forked it.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    command = [sys.executable, "-c", measure, *LAUNCH, "logs", submission.run.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert sum(1 for _ in process.stdout) == count
        peak_kib = int(process.stderr.read())
        assert process.wait(PATIENCE) == 0
    assert peak_kib < 100 * 1024
