"""One event file in the run's `tensorboard/`. Each new rank 0 replaces it with one of the whole history."""

import contextlib
import io
import json
import math
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer.config.section import flattened
from trainer.config.values import is_url
from trainer.run.folder import Submission
from trainer.run.journal import Row
from trainer.sinks.base import scalars, settings_of

UPLOAD_SECONDS = 30.0
"""An object store cannot append, so there the whole file is written again this often."""


class TensorBoardSink:
    def __init__(self, submission: Submission) -> None:
        self._storage = submission.run.storage
        self._key = f"tensorboard/events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._replaced = [
            entry.key for entry in self._storage.list("tensorboard") if ".tfevents." in entry.key
        ]
        self._content, self._stored, self._stored_at = io.BytesIO(), 0, -math.inf
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Makes a TensorBoard that is open forget what it has read from the replaced file.
        self._add(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))
        self._add(Event(wall_time=time.time(), summary=_hyperparameters(submission)))

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(row).items()]
            self._add(Event(wall_time=row["time"], step=row["step"], summary=Summary(value=values)))
        if not is_url(self._storage.url) or time.monotonic() - self._stored_at > UPLOAD_SECONDS:
            self._store()

    def close(self) -> None:
        self._store()

    def _add(self, event: Event) -> None:
        RecordWriter(self._content).write(event.SerializeToString())

    def _store(self) -> None:
        content = self._content.getvalue()
        if len(content) == self._stored:
            return
        if self._stored and not is_url(self._storage.url):
            # In place, since TensorBoard keeps the file open. If it is gone, a successor has taken over.
            with (
                contextlib.suppress(FileNotFoundError),
                Path(self._storage.url, self._key).open("r+b") as file,
            ):
                file.seek(self._stored)
                file.write(content[self._stored :])
        else:
            self._storage.write(self._key, content, durable=False)
        self._stored, self._stored_at = len(content), time.monotonic()
        self._storage.delete(self._replaced)
        self._replaced = []


def _hyperparameters(submission: Submission) -> Summary:
    """For the HParams tab. TensorBoard's own helper for this needs TensorFlow."""
    start = plugin_data_pb2.SessionStartInfo(group_name=submission.run.name)
    for key, value in flattened(settings_of(submission)).items():
        if isinstance(value, bool):
            start.hparams[key].bool_value = value
        elif isinstance(value, int | float):
            start.hparams[key].number_value = value
        elif value not in (None, []):
            start.hparams[key].string_value = value if isinstance(value, str) else json.dumps(value)
    described = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=start))
    return Summary(
        value=[
            Summary.Value(
                tag=metadata.SESSION_START_INFO_TAG, metadata=described, tensor=metadata.NULL_TENSOR
            )
        ]
    )
