"""Turns a worker's exception into the record that `launcher status` shows."""

import socket
import traceback

from trainer.config.credentials import secret_masker
from trainer.errors import ConfigError, FatalError
from trainer.run.records import Failure
from trainer.vitals import Vitals


def describe_failure(error: BaseException, vitals: Vitals) -> Failure:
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
    return locate(failure, vitals)


def _text(lines: list[str]) -> str:
    # A file name that is no UTF-8 leaves surrogates in a message, which JSON cannot hold.
    return secret_masker()("".join(lines)).encode(errors="backslashreplace").decode()


def locate(failure: Failure, vitals: Vitals) -> Failure:
    failure = failure.replace(host=socket.gethostname())
    if not vitals.generation:
        return failure
    return failure.replace(rank=vitals.rank, step=vitals.step, incident=f"generation {vitals.generation}")
