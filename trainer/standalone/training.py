"""Trains in the one group that there is. When it or a peer fails, a worker saves what it has and exits."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from trainer.config import Config
from trainer.devices.runtime import Runtime
from trainer.distributed.engine_group import default_group_denied, watch_engine_group
from trainer.distributed.group import Group
from trainer.errors import GroupBroken, StateDiscarded
from trainer.loop.deadline import watch_grace_period
from trainer.loop.trainer import Exit, Trainer
from trainer.process import stop_signals
from trainer.process.failures import describe_failure
from trainer.process.loading import build_task
from trainer.process.status import Stop, WorkerStatus
from trainer.reporting.metrics.without_agent import watched_status
from trainer.run.folder import Submission
from trainer.run.records import Claim, Outcome
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher
from trainer.streaming import settings as streaming
from trainer.task import Task
from trainer.training.workload import Workload


def train_in_group(
    submission: Submission,
    group: Group,
    runtime: Runtime,
    make_task: Callable[[Config], Task] = build_task,
    on_ready: Callable[[Trainer, WorkerStatus], None] = lambda *_: None,
) -> Outcome:
    """Trains an admitted submission. After an error that a restart may cure, it stays open."""
    with contextlib.ExitStack() as stack:
        publisher = Publisher(submission.run.storage)
        stack.callback(publisher.close)
        status = stack.enter_context(watched_status(submission, group, publisher))
        stack.enter_context(_stop_on_signals(status))
        watch_engine_group(group, status)
        stack.enter_context(default_group_denied())
        stack.enter_context(streaming.using(streaming.of_worker(submission, status)))
        try:
            workload = Workload(make_task(submission.task_config), submission.task_config, runtime)
            stack.callback(workload.loader.close)
            trainer = Trainer(submission, workload, status, publisher)
            stack.callback(trainer.reporter.sinks.stop)
            on_ready(trainer, status)
            group.generation = group.decide(functools.partial(_claim_next, submission))
            stack.enter_context(
                _stop_on_cancel(submission, status) if group.rank == 0 else contextlib.nullcontext()
            )
            exit = _train_or_save(trainer, status, group)
        except (GroupBroken, StateDiscarded):  # The failure is another worker's.
            raise
        except Exception as error:
            failure = describe_failure(error, status)
            with contextlib.suppress(StorageError):
                submission.add_failure(failure)
                if failure.kind != "exception":
                    submission.end(Outcome(state="failed", error=failure))
            raise
    preempted = Outcome(state="preempted", progress=trainer.reporter.progress.now())
    return preempted if exit is Exit.PREEMPTED else submission.outcome() or preempted


def _train_or_save(trainer: Trainer, status: WorkerStatus, group: Group) -> Exit:
    overdue, done = threading.Event(), threading.Event()

    def give_up() -> None:
        overdue.set()
        group.broken.set()

    watch_grace_period(trainer.workload.config.recovery.grace_period, status, trainer.voter, give_up, done)
    try:
        return trainer.train(group)
    except GroupBroken as error:
        group.abort()
        if exit := trainer.save_alone(group.generation, stopping=overdue.is_set()):
            return exit
        raise GroupBroken(f"A peer was lost, or another group has taken the run over. {error}") from None
    except Exception as error:
        with contextlib.suppress(Exception):  # Its device may be past saving, and the first error counts.
            if trainer.withdraw(error):
                group.abort()
                trainer.save_alone(group.generation)
        raise
    finally:
        done.set()


def _claim_next(submission: Submission) -> int:
    generation = submission.run.latest_generation() + 1
    while not submission.run.claim_generation(generation, Claim(submission=submission.number)):
        generation += 1
    return generation


def _stop_on_signals(status: WorkerStatus) -> contextlib.AbstractContextManager[None]:
    def stop(how: Stop) -> None:
        if how == Stop.CANCEL and status.stop:
            raise KeyboardInterrupt
        status.ask_to_stop(how)

    return stop_signals.handled_by(stop)


@contextlib.contextmanager
def _stop_on_cancel(submission: Submission, status: WorkerStatus) -> Iterator[None]:
    leaving = threading.Event()

    def watch() -> None:
        while not leaving.wait(1.0):
            with contextlib.suppress(StorageError):
                if submission.requests().cancel:
                    status.ask_to_stop(Stop.CANCEL)

    threading.Thread(target=watch, name="cancel-watch", daemon=True).start()
    try:
        yield
    finally:
        leaving.set()
