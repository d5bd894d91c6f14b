"""Commands that work on a run's checkpoints."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from launcher.commands.observe import json_option, run_argument, set_option
from launcher.freezing.project import import_roots
from launcher.runs.actions import forking
from launcher.runs.finding import find_submission, is_spec, secrets_of
from launcher.spec.model import load_spec
from launcher.views import display
from launcher.views.files import file_at
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog, CheckpointId, Damaged
from trainer.run.folder import Submission
from trainer.storage.parallel import parallel_map

_SILENT = "notify=null"
"""Scoring posts nothing, and so does without the webhook's variable."""

checkpoint_option = click.option(
    "--checkpoint", default="last", show_default=True, help="last, best, best:SCORE or a step."
)
new_code_option = click.option(
    "--new-code", is_flag=True, help="Uses your files as they are now, and not the code that RUN has frozen."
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
@set_option
@new_code_option
@json_option
def evaluate_command(
    run: str, checkpoint: str, overrides: tuple[str, ...], new_code: bool, as_json: bool
) -> None:
    """Scores a checkpoint on this box: with the spec as it is now if RUN is one, else as it was submitted."""
    submission, variables = _for_scoring(run, overrides, new_code)
    step = Catalog(submission.run.storage).select(checkpoint).step
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "scores.json").absolute()
        _run_with_task(submission, variables, "evaluate", str(step), str(output))
        scores = json.loads(output.read_text())
    if as_json:
        print(json.dumps({"step": step, "validation": scores}, indent=2))
    else:
        print(display.printable(f"step {step}: {display.scores(scores)}"))


@click.command("predict")
@run_argument
@click.option("--output", "-o", required=True, metavar="FILE", help="A .jsonl or a .parquet file.")
@checkpoint_option
@click.option(
    "--data",
    default="val_data",
    show_default=True,
    metavar="ATTRIBUTE[/NAME]",
    help="The task's attribute with the dataset, and one of its named sets.",
)
@click.option("--workers", type=click.IntRange(1, 256), help="Default: one for each GPU, else as on a node.")
@set_option
@new_code_option
def predict_command(
    run: str,
    output: str,
    checkpoint: str,
    data: str,
    workers: int | None,
    overrides: tuple[str, ...],
    new_code: bool,
) -> None:
    """Writes a checkpoint's outputs on this box, one row per sample and in order. RUN is as for evaluate."""
    path = file_at(output, "predictions.jsonl")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".parquet"):
        raise ConfigError(f"{path} must end in .jsonl or .parquet, which decides its format.")
    submission, variables = _for_scoring(run, overrides, new_code)
    step = Catalog(submission.run.storage).select(checkpoint).step
    options = [f"--data={data}", *[f"--workers={workers}"] * bool(workers)]
    _run_with_task(submission, variables, "predict", str(step), str(path.absolute()), *options)
    print(f"Wrote the predictions of step {step} to {path}")


@click.command("export")
@run_argument
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="PATH",
    help="A .safetensors file, or a folder.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["safetensors", "huggingface"]),
    default="safetensors",
    show_default=True,
    help="`huggingface` builds the task on this box, and writes a folder for from_pretrained or peft.",
)
@checkpoint_option
@click.option(
    "--part",
    default="model",
    show_default=True,
    metavar="NAME",
    help="Another attribute of the task, or `unaveraged` for the weights behind an average.",
)
def export_command(run: str, output: str, form: str, checkpoint: str, part: str) -> None:
    """Writes the weights that a checkpoint was scored with, under the model's key names."""
    submission = find_submission(run)
    step = Catalog(submission.run.storage).select(checkpoint).step
    path = Path(output) if form == "huggingface" else file_at(output, f"{part}.safetensors")
    arguments = [str(step), str(path.absolute()), f"--part={part}"]
    if form == "huggingface":
        _run_with_task(submission, secrets_of(run, [_SILENT]), "export-pretrained", *arguments)
    else:
        _run_with_torch(["export", submission.run.url, *arguments])
    print(f"Wrote the weights of step {step} to {path}")


def _for_scoring(run: str, overrides: tuple[str, ...], new_code: bool) -> tuple[Submission, dict[str, str]]:
    """The run with the settings and the code to score it with, and the variables that those need."""
    submission = find_submission(run, overrides)
    record, trained = submission.record, submission.task_config.train
    if not is_spec(run):
        if not (overrides or new_code):
            return submission, {}
        spec, workdir, frozen = forking.stored_spec(
            submission, overrides, {}, lambda _: None, new_code=new_code
        )
    else:
        spec, workdir, frozen = load_spec(Path(run), [*overrides, _SILENT]), Path(run).parent.resolve(), None
        # How the checkpoint was trained is settled, whatever the file says now.
        flagged = [match[1] for flag in overrides if (match := re.match(r"\s*train\.(\w+)", flag))]
        now = {key: getattr(spec.train, key, None) for key in ("precision", *flagged)}
        spec = spec.model_copy(update={"train": spec.train and trained.model_copy(update=now)})
    variables = spec.secrets()
    if not frozen:
        roots = import_roots(workdir, spec.entry_file, spec.config().entry_module)
        listed = [
            os.environ.get("LAUNCHER_USER_PATH"),
            *(str(one.folder) for one in roots if one.goes_on_path),
        ]
        variables["LAUNCHER_USER_PATH"] = os.pathsep.join(filter(None, listed))
    record = record.replace(spec=spec.stored(), workdir=str(workdir), code=frozen and frozen.code)
    return Submission(submission.run, record), variables


def _run_with_task(submission: Submission, variables: dict[str, str], action: str, *arguments: str) -> None:
    """With the submission's code and `setup`."""
    from components.preparation import prepare  # Other commands start faster without it.

    os.environ.update({"PYTHONHASHSEED": "0"} | os.environ | variables)
    with prepare(submission, functools.partial(print, file=sys.stderr), training=False) as ready:
        settings = json.dumps(ready.submission.config.stored()).encode()
        _run_with_torch([action, submission.run.url, *arguments], ready.python, input=settings)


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
