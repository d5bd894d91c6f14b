"""How long `list` and `compare` take for 200 runs in a folder."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import BIN, report
from trainer.run.folder import RunFolder
from trainer.storage import open_storage

RUNS, ROUNDS = 200, 7


def launcher(folder, *arguments):
    started = time.perf_counter()
    subprocess.run([BIN / "launcher", *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        launcher(folder, "init", ".")
        launcher(folder, "submit", "spec.yaml")
        original, names = Path(folder, "runs", "spirals"), [f"run-{number}" for number in range(RUNS)]
        for number, name in enumerate(names):
            run = RunFolder(open_storage(str(shutil.copytree(original, original.with_name(name)))))
            record = run.latest_submission().record
            record.spec["train"]["optimizer"]["lr"] *= number + 1
            Path(run.url, "submissions/000001/submission.json").write_bytes(record.encode())
        shutil.rmtree(original)
        commands = {
            "list": ["list"],
            "compare runs": ["compare", "runs"],
            "compare runs -o page.html": ["compare", "runs", "-o", "page.html"],
            "compare, with each run by name": ["compare", *names],
        }
        for label, arguments in commands.items():
            report(f"launcher {label}", [launcher(folder, *arguments) for _ in range(ROUNDS)], "s")
