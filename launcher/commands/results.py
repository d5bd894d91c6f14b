"""Commands that work on a run's checkpoints."""

import functools
import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from launcher.commands.observe import json_option, run_argument
from launcher.runs.status import find_submission
from launcher.spec.model import load_spec
from launcher.views import display
from trainer.run.catalog import Catalog, CheckpointId, Damaged
from trainer.run.folder import Submission
from trainer.storage.parallel import parallel_map

checkpoint_option = click.option(
    "--checkpoint", default="last", show_default=True, help="last, best, best:SCORE or a step."
)


@click.command("checkpoints")
@run_argument
@click.option("--verify", is_flag=True, help="Reads every object and checks it. Exits with 1 on any damage.")
@json_option
def checkpoints_command(run: str, verify: bool, as_json: bool) -> None:
    """Lists a run's checkpoints, the newest first."""
    catalog = Catalog(find_submission(run).run.storage)
    newest = catalog.newest()
    found = [_inspect(catalog, one, newest.best if newest else {}, verify) for one in catalog.committed()]
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        rows = [_as_row(one, verify) for one in found]
        print(
            display.table(("STEP", "SAVED", "SIZE", "KEPT AS", "CHECK"), rows) if rows else "No checkpoints."
        )
    if verify and any(one["damage"] for one in found):
        sys.exit(1)


@click.command("evaluate")
@run_argument
@checkpoint_option
@json_option
def evaluate_command(run: str, checkpoint: str, as_json: bool) -> None:
    """Scores a checkpoint on this box: with the spec as it is now if RUN is one, else as it was submitted."""
    from components.preparation import prepare  # Other commands start faster without it.

    submission = find_submission(run)
    step = Catalog(submission.run.storage).select(checkpoint).step
    record, secrets = submission.record, {}
    if Path(run).is_file():
        spec = load_spec(Path(run))
        train = spec.train and submission.task_config.train.model_copy(
            update={"precision": spec.train.precision}
        )
        stored, secrets = spec.model_copy(update={"train": train}).stored(), spec.secrets()
        record = record.replace(spec=stored, workdir=str(Path(run).parent.resolve()), code=None)
    os.environ.update({"PYTHONHASHSEED": "0"} | os.environ | secrets)
    log = functools.partial(print, file=sys.stderr)
    with prepare(Submission(submission.run, record), log, training=False) as ready:
        output = ready.scratch / "scores.json"
        arguments = ["evaluate", submission.run.url, str(step), str(output)]
        settings = json.dumps(ready.submission.config.stored()).encode()
        _run_with_torch(arguments, ready.python, input=settings)
        scores = json.loads(output.read_text())
    if as_json:
        print(json.dumps({"step": step, "validation": scores}, indent=2))
    else:
        print(display.printable(f"step {step}: {display.scores(scores)}"))


@click.command("export")
@run_argument
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.safetensors",
)
@checkpoint_option
@click.option(
    "--part",
    default="model",
    show_default=True,
    metavar="NAME",
    help="Another attribute of the task, or `unaveraged` for the weights behind an average.",
)
def export_command(run: str, output: Path, checkpoint: str, part: str) -> None:
    """Writes the weights that a checkpoint was scored with as safetensors, under the model's key names."""
    folder = find_submission(run).run
    step = Catalog(folder.storage).select(checkpoint).step
    _run_with_torch(["export", folder.url, str(step), str(output.absolute()), f"--part={part}"])
    print(f"Wrote the weights of step {step} to {output}")


def _run_with_torch(arguments: list[str], python: str = sys.executable, **options: Any) -> None:
    # What the task prints goes to stderr, so that stdout holds just the result.
    done = subprocess.run(
        [python, "-P", "-m", "trainer.offline", *arguments], stdout=2, check=False, **options
    )
    if done.returncode:
        sys.exit(2 if done.returncode == 2 else 1)


def _inspect(
    catalog: Catalog, checkpoint: CheckpointId, best: dict[str, int], verify: bool
) -> dict[str, Any]:
    facts: dict[str, Any] = {"step": checkpoint.step, "folder": checkpoint.folder, "damage": None}
    try:
        manifest = catalog.manifest(checkpoint)
        facts |= manifest.model_dump(include={"time", "permanent", "validation"})
        facts |= {
            "bytes": manifest.size,
            "best": [name for name, step in best.items() if step == manifest.step],
        }
        if verify:
            parallel_map(
                lambda o: catalog.read_object(checkpoint, o, memoryview(bytearray(o.size))),
                manifest.objects,
                4,
            )
    except Damaged as error:
        facts["damage"] = str(error)
    return facts


def _as_row(facts: dict[str, Any], verified: bool) -> tuple[object, ...]:
    check = f"DAMAGED: {facts['damage']}" if facts["damage"] else "intact" if verified else "-"
    if "time" not in facts:
        return facts["step"], "?", "?", "?", check
    reasons = [*(["permanent"] if facts["permanent"] else []), *(f"best {name}" for name in facts["best"])]
    saved = f"{datetime.fromtimestamp(facts['time']):%Y-%m-%d %H:%M:%S}"
    return facts["step"], saved, f"{facts['bytes'] / 2**20:.1f} MiB", ", ".join(reasons) or "recent", check
