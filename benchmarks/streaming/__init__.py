"""Streaming from MinIO beside litdata, WebDataset and `datasets`: speed, a late resume, and memory."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from benchmarks.harness import ROOT, ratio, report, scratch
from benchmarks.streaming import corpus

PEERS = {"parquet": ("litdata", "datasets"), "jsonl": ("datasets",), "tar": ("WebDataset",)}
OURS = "elastic-launcher"
FILES, ROUNDS = 30, 3
RESUME_AT = (0.1, 0.5, 0.9)


def main():
    from benchmarks.streaming.readers import BATCH
    from tests.support.object_stores import MinIO

    with MinIO() as server:
        bucket = server.new_bucket()
        os.environ.update(bucket.environment(), HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")
        corpus.upload(bucket, "corpus", FILES)
        batches = FILES * corpus.RECORDS_PER_FILE // BATCH
        for kind, peers in PEERS.items():
            url, speeds = f"{bucket.url}/corpus/{kind}", {}
            for library in (OURS, *peers):
                first = read(library, url, kind, most=1, prepare=True)["first"]
                if library == OURS:
                    report(f"{kind}: {OURS}, first batch with indexing", [first], "s")
                speeds[library] = compare(library, url, kind, [int(batches * share) for share in RESUME_AT])
            ratio(f"{kind}: against the best peer", speeds.pop(OURS) / max(speeds.values()))
        corpus.upload(bucket, "small", FILES // 3, ["parquet"])
        corpus.upload(bucket, "large", FILES // 3 * 10, ["parquet"])
        for folder in ("small", "large"):
            result = read(OURS, f"{bucket.url}/{folder}/parquet", "parquet", watch_memory=True)
            report(f"peak memory over {result['records']:,} records", [result["memory"]], "MiB", 2**-20)


def compare(library, url, kind, positions):
    """With 0, 1 and 2 loader processes, and then again with whichever was fastest."""
    runs = {n: read(library, url, kind, n, states_at=() if n else positions) for n in (0, 1, 2)}
    best = min(runs, key=lambda processes: runs[processes]["seconds"])
    epochs = [runs[best], *(read(library, url, kind, best) for _ in range(ROUNDS - 1))]
    assert {one["records"] for one in epochs} == {FILES * corpus.RECORDS_PER_FILE}
    speeds = [one["records"] / one["seconds"] for one in epochs]
    speed = report(f"{kind}: {library}, {best} loader processes", speeds, "k/s", 1e-3)
    for share, state in zip(RESUME_AT, runs[0]["states"], strict=True):
        first = read(library, url, kind, state=state, most=1)["first"]
        report(f"{kind}: {library}, first batch of a resume at {share:.0%}", [first], "s")
    return speed


def read(library, url, kind, processes=0, *, prepare=False, watch_memory=False, **options):
    arguments = json.dumps({"library": library, "url": url, "kind": kind, "processes": processes, **options})
    with scratch() as home:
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
