"""Turns a worker's exception into the record that `launcher status` shows."""

import socket
import traceback

from trainer.errors import ConfigError, FatalError
from trainer.run.records import Failure
from trainer.vitals import Vitals


def describe_failure(error: BaseException, vitals: Vitals) -> Failure:
    if isinstance(error, FatalError):
        failure = Failure(kind="config" if isinstance(error, ConfigError) else "fatal", message=str(error))
    else:
        message = "".join(traceback.format_exception_only(error)).strip()
        failure = Failure(
            kind="exception", message=message, traceback="".join(traceback.format_exception(error))
        )
    return locate(failure, vitals)


def locate(failure: Failure, vitals: Vitals) -> Failure:
    failure = failure.replace(host=socket.gethostname())
    if not vitals.generation:
        return failure
    return failure.replace(rank=vitals.rank, step=vitals.step, incident=f"generation {vitals.generation}")
