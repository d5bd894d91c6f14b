"""Turns a worker's exception into the record that `launcher status` shows."""

import re
import socket
import traceback

from trainer.config.credentials import secret_masker
from trainer.errors import ConfigError, DisagreementError, FatalError, NodeFault
from trainer.process.status import WorkerStatus
from trainer.process.user_code import is_ours, is_users
from trainer.run.records import Failure

NO_COLLECTIVES = (
    "A task has no torch.distributed group under any scheduler, since its result would depend on the "
    "cluster. For a loss over the whole batch, write encode() and joint_loss() in place of loss()."
)
LESS_MEMORY = (
    "Lower train.micro_batch_size for fewer activations, or raise train.shards to spread the weights and the "
    "optimizer's state over more workers."
)
LONE_SAMPLE = "Expected more than 1 value per channel"
"""What BatchNorm says of a micro-batch of one."""
_OUT_OF_SHARED_MEMORY = ("file </torch_", "out of shared memory")
_MORE_SHARED_MEMORY = (
    "Loader processes pass batches through /dev/shm, which is full. Raise kubernetes.shared_memory or "
    "docker.shared_memory, lower train.micro_batch_size, or set train.loader_workers to 0."
)
_REMEDIES = {
    LONE_SAMPLE: ("A micro-batch had one sample. Set train.drop_last, or raise train.micro_batch_size."),
    "Default process group has not been initialized": NO_COLLECTIVES,
    "out of bounds for storage of size 0": (
        "Under train.shards, a block's weights are freed after a pass. So a gradient of a gradient cannot go "
        "through it, and no view of its weights can be kept."
    ),
    "FSDP does not support deepcopy": "Under train.shards, copy the model in __init__, not during the run.",
    **dict.fromkeys(_OUT_OF_SHARED_MEMORY, _MORE_SHARED_MEMORY),
}
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|can't allocate memory|std::bad_alloc")
_MISTAKES = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    SyntaxError,
    TypeError,
    ZeroDivisionError,
)
_OF_THE_MACHINE = re.compile(
    r"CUDA|cu[A-Z]|CU[A-Z]+_|cusolver|NCCL|HIP|MIOpen|Triton|INTERNAL ASSERT|DataLoader worker|"
    r"(?i:memory(?![ _](format|location))|allocat|file|stream|resource|thread|timed? ?out|connect)"
)
"""torch raises RuntimeError for a wrong shape and for a failing device alike."""
_LOADER_FRAMES = re.compile(
    r'Original Traceback.*File "[^"]*/trainer/data/loader\.py"[^\n]*\n(?:    [^\n]*\n)*', re.DOTALL
)


def describe_failure(error: BaseException, status: WorkerStatus) -> Failure:
    if isinstance(error, NodeFault):
        failure = Failure(
            kind="exception", message=_text([str(error)]), fault=error.fault, finding=error.finding
        )
    elif isinstance(error, DisagreementError):
        failure = Failure(kind="fatal", message=_text([str(error)]), finding=error.finding)
    elif isinstance(error, FatalError):
        failure = Failure(
            kind="config" if isinstance(error, ConfigError) else "fatal", message=_text([str(error)])
        )
    else:
        message = traceback.format_exception_only(error)
        remedies = [remedy for words, remedy in _REMEDIES.items() if words in "".join(message)]
        is_fatal = remedies or _is_mistake(error, status)
        remedies += [LESS_MEMORY] if _OUT_OF_MEMORY.search("".join(message)) else []
        failure = Failure(
            kind="fatal" if is_fatal else "exception",
            message=_text([*message, *remedies]).strip(),
            traceback=_text(_from_the_users_line(error)),
        )
    return locate(failure, status)


def _is_mistake(error: BaseException, status: WorkerStatus) -> bool:
    """Whether it is of a kind that the same code on the same samples raises again."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error.__cause__ or error.__context__, OSError):
        return False
    if any(one.filename.endswith("/trainer/data/loader.py") for one in frames) or _LOADER_FRAMES.search(
        str(error)
    ):
        # Once data has been read, a None or a missing key may be a file that is away for a moment.
        return isinstance(error, _MISTAKES) and status.step <= 1
    # A backward pass and an update run the task's graph and optimizer, without a frame of its own.
    is_in_a_step = any(re.search("/trainer/training/(passes|update)/", one.filename) for one in frames)
    if not is_in_a_step and _first_of_the_users(frames) is None:
        return False
    if type(error) not in (RuntimeError, ValueError):
        return isinstance(error, _MISTAKES)
    # Who raises one of these two by hand, in a task or a library, may mean anything.
    last = frames[-1]
    is_an_operations = is_users(last.filename) and not (last.line or "raise").startswith("raise")
    return (is_an_operations or "/torch/" in last.filename) and not _OF_THE_MACHINE.search(str(error))


def _first_of_the_users(frames: traceback.StackSummary) -> int | None:
    """Of those that we have called. A program that calls `fit` has frames before ours."""
    entered = next((index for index, frame in enumerate(frames) if is_ours(frame.filename)), 0)
    return next((index for index in range(entered, len(frames)) if is_users(frames[index].filename)), None)


def _from_the_users_line(error: BaseException) -> list[str]:
    """The frames of ours that lead up to it say nothing about the cause."""
    if frames := _LOADER_FRAMES.search(str(error)):
        return ["Traceback (most recent call last):\n", str(error)[frames.end() :]]
    trace = traceback.TracebackException.from_exception(error)
    del trace.stack[: _first_of_the_users(trace.stack) or 0]
    return list(trace.format())


def _text(lines: list[str]) -> str:
    # A file name that is no UTF-8 leaves surrogates in a message, which JSON cannot hold.
    return secret_masker()("".join(lines)).encode(errors="backslashreplace").decode()


def locate(failure: Failure, status: WorkerStatus) -> Failure:
    failure = failure.replace(host=socket.gethostname())
    if not status.generation:
        return failure
    return failure.replace(rank=status.rank, step=status.step, incident=f"generation {status.generation}")
