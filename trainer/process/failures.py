"""Turns a worker's exception into the record that `launcher status` shows."""

import socket
import traceback

from trainer.config.credentials import secret_masker
from trainer.errors import ConfigError, FatalError
from trainer.process.status import WorkerStatus
from trainer.run.records import Failure


def describe_failure(error: BaseException, status: WorkerStatus) -> Failure:
    if isinstance(error, FatalError):
        failure = Failure(
            kind="config" if isinstance(error, ConfigError) else "fatal", message=_text([str(error)])
        )
    else:
        message, trace = traceback.format_exception_only(error), traceback.format_exception(error)
        if "Expected more than 1 value per channel" in message[-1]:
            message.append(
                "A micro-batch had one sample. Set train.drop_last, or raise train.micro_batch_size."
            )
        failure = Failure(kind="exception", message=_text(message).strip(), traceback=_text(trace))
    return locate(failure, status)


def _text(lines: list[str]) -> str:
    # A file name that is no UTF-8 leaves surrogates in a message, which JSON cannot hold.
    return secret_masker()("".join(lines)).encode(errors="backslashreplace").decode()


def locate(failure: Failure, status: WorkerStatus) -> Failure:
    failure = failure.replace(host=socket.gethostname())
    if not status.generation:
        return failure
    return failure.replace(rank=status.rank, step=status.step, incident=f"generation {status.generation}")
