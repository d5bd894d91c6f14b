"""Removes a run's folder, once it is known to hold nothing but a run that has ended."""

from pathlib import Path

from launcher.runs.status import run_status
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.storage import open_storage

_WRITTEN_BEFORE_THE_SUBMISSION = ("checkpoints/step-", "checkpoints/frozen/", "history/00000000/", "drafts/")
_CLOCK_SLACK_SECONDS = 900.0


def check_deletable(submission: Submission) -> int:
    """Returns the folder's size in bytes."""
    run = submission.run
    _refuse_if_live(submission)
    by_hand = "so nothing is deleted. Move that away, or delete the run's files by hand."
    if not is_url(run.url) and Path(submission.record.workdir).resolve().is_relative_to(
        Path(run.url).resolve()
    ):
        raise ConfigError(f"{run.url} also holds the run's spec and code, {by_hand}")
    entries, first = run.storage.list(), (run.submission(1) or submission).record.time
    for entry in entries:
        inner, found, _ = entry.key.partition("/submissions/000001/submission.json")
        if found:
            raise ConfigError(f"{run.url} also holds the run {inner}, {by_hand}")
        is_code = entry.key.startswith("code/") and entry.key.endswith(".tar.gz")
        is_early = entry.modified < first - _CLOCK_SLACK_SECONDS and not entry.key.startswith("submissions/")
        if is_early and not is_code and not entry.key.startswith(_WRITTEN_BEFORE_THE_SUBMISSION):
            raise ConfigError(f"{run.url} also holds {entry.key}, which is older than the run, {by_hand}")
    return sum(entry.size for entry in entries)


def delete(submission: Submission) -> None:
    """Its records go last, so that a delete that is cut short can be given again."""
    _refuse_if_live(submission)  # It may have been submitted while the user was asked.
    storage = open_storage(submission.run.url)
    storage.delete(entry.key for entry in storage.list() if not entry.key.startswith("submissions/"))
    storage.delete_all()


def _refuse_if_live(submission: Submission) -> None:
    run = submission.run
    if run_status(run.latest_submission() or submission).is_live:
        raise ConfigError(f"{run.url} is live, so it is not deleted. Stop it first with `launcher cancel`.")
