"""Streaming from MinIO beside litdata, WebDataset and `datasets`: speed, a late resume, and memory."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, paired_ratio, report
from benchmarks.streaming import corpus

PEERS = {"parquet": ("litdata", "datasets"), "jsonl": ("datasets",), "tar": ("WebDataset",)}
OURS = "elastic-launcher"
FILES = {"parquet": 50, "jsonl": 50, "tar": 25}
ROUNDS = 7
RESUME_AT = (0.1, 0.5, 0.9)


def main():
    from tests.support.object_stores import MinIO

    with MinIO() as server:
        bucket = server.new_bucket()
        os.environ.update(bucket.environment(), HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")
        for kind, peers in PEERS.items():
            compare(corpus.upload(bucket, "corpus", FILES[kind], kind), kind, peers)
        for files in (10, 100):
            result = read(
                OURS, corpus.upload(bucket, f"of-{files}", files, "parquet"), "parquet", watch_memory=True
            )
            report(f"peak memory over {result['records']:,} records", [result["memory"]], "MiB", 2**-20)


def compare(url, kind, peers):
    """Each library finds its best number of loader processes. Ours and the best peer then take turns."""
    tuned = {library: tune(library, url, kind) for library in (OURS, *peers)}
    speeds = {OURS: [], max(peers, key=lambda peer: tuned[peer][0]): []}
    for _ in range(ROUNDS):
        for library, some in speeds.items():
            some.append(speed_of(read(library, url, kind, tuned[library][1]), kind))
    for library, some in speeds.items():
        report(f"{kind}: {library}, in turns", some, "k/s", 1e-3)
    paired_ratio(f"{kind}: against the best peer", *speeds.values())


def tune(library, url, kind):
    """Returns the best speed and its number of loader processes. It also times resumes."""
    from benchmarks.streaming.readers import BATCH

    first = read(library, url, kind, most=1, prepare=True)["first"]
    if library == OURS:
        report(f"{kind}: {OURS}, first batch with indexing", [first], "s")
    positions = [int(share * FILES[kind] * corpus.RECORDS_PER_FILE / BATCH) for share in RESUME_AT]
    runs = {n: read(library, url, kind, n, states_at=() if n else positions) for n in (0, 1, 2)}
    speed, processes = max((speed_of(run, kind), n) for n, run in runs.items())
    report(f"{kind}: {library}, best with {processes} loader processes", [speed], "k/s", 1e-3)
    for share, state in zip(RESUME_AT, runs[0]["states"], strict=True):
        first = read(library, url, kind, state=state, most=1)["first"]
        report(f"{kind}: {library}, first batch of a resume at {share:.0%}", [first], "s")
    return speed, processes


def speed_of(epoch, kind):
    assert epoch["records"] == FILES[kind] * corpus.RECORDS_PER_FILE
    return epoch["records"] / epoch["seconds"]


def read(library, url, kind, processes=0, *, prepare=False, watch_memory=False, **options):
    arguments = json.dumps({"library": library, "url": url, "kind": kind, "processes": processes, **options})
    with contextlib.ExitStack() as cleanup:
        # Always the same path, since litdata's state holds that of its cache.
        (home := Path(tempfile.gettempdir(), f"bench-streaming-{os.getpid()}")).mkdir()
        cleanup.callback(shutil.rmtree, home)
        environment = os.environ | dict.fromkeys(("HOME", "TMPDIR", "HF_HOME"), str(home))
        environment |= {"PREPARE": "1" * prepare}
        environment |= {} if library == OURS else {"PYTHONPATH": str(ROOT / ".tools" / "streaming-peers")}
        command = [sys.executable, "-m", "benchmarks.streaming.readers", arguments, home / "result"]
        with (home / "log").open("w") as log:
            process, memory = (
                psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT),
                0,
            )
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = max(memory, sum(one.memory_info().rss for one in (process, *process.children(True))))
            time.sleep(0.1)
        process.wait()  # litdata may crash on its way out.
        assert (home / "result").exists(), (home / "log").read_text()[-3000:]
        return json.loads((home / "result").read_text()) | {"memory": memory}
