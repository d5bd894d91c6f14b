"""What a run leaves in its folder when it ends."""

import json

from trainer.run.folder import Submission
from trainer.run.journal import encode_row, read_history
from trainer.run.records import Outcome, Progress, State


def write_outcome(submission: Submission, state: State, progress: Progress) -> None:
    """A preemption is no outcome, since a scheduler may bring the nodes back."""
    storage = submission.run.storage
    if state == "succeeded":
        storage.write("history.jsonl", b"".join(map(encode_row, read_history(storage))))
        summary = progress.model_dump(include={"step", "samples", "validation", "best", "stopped_early"})
        storage.write("summary.json", json.dumps(summary, indent=2).encode())
    if state != "preempted":
        submission.end(Outcome(state=state, progress=progress))
