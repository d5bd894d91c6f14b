"""Run folders written by hand, for what only reads them."""

from trainer.config.reading.reader import config_from
from trainer.run import admission
from trainer.run.folder import RunFolder
from trainer.run.journal import encode_row
from trainer.run.records import BestScore, Outcome, Progress
from trainer.storage import open_storage


def new_submission(storage, name="run", **spec):
    """The run's first submission, or its next one."""
    train = {"duration": "100 steps", "batch_size": 4}
    config = config_from(
        {"name": name, "task": "tasks:Task", "storage": str(storage), "train": train, **spec}
    )
    run = RunFolder(open_storage(config.run_url))
    return run.add_submission(admission.next_record(run.latest_submission(), config, "local", storage))


def ended(submission, scores, best=None, state="succeeded"):
    """`best` has values by the scores' names."""
    bests = {name: BestScore(value=value, step=50) for name, value in (best or {}).items()}
    progress = Progress(step=100, total_steps=100, validation=scores, best=bests)
    submission.end(Outcome(state=state, progress=progress))
    return submission


def write_rows(submission, folder, rows):
    submission.run.storage.write(f"{folder}/000000.jsonl", b"".join(map(encode_row, rows)))


def train_row(step, **terms):
    return {"kind": "train", "step": step, "time": 1000.0 + step, "terms": terms, "samples_per_second": 50.0}


def validation_row(step, scores):
    return {"kind": "validation", "step": step, "time": 1000.0 + step, "scores": scores}
