"""`launcher predict`. Workers take the batches in turn, and a full pipe keeps each from running far ahead."""

import contextlib
import functools
import importlib
import itertools
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from trainer import torch_private
from trainer.config import Config
from trainer.errors import ConfigError, FatalError
from trainer.offline.outputs import outputs, task_with_data
from trainer.offline.restoring import gpus_here, restored
from trainer.offline.rows import format_of
from trainer.run.catalog import Catalog, Manifest
from trainer.storage import StorageError, open_storage
from trainer.storage.directory.outputs import written_whole


def predict(config: Config, run: str, manifest: Manifest, path: Path, data: str, workers: int | None) -> None:
    """The file appears whole or not at all."""
    gpus, form = gpus_here(config), format_of(path)
    if workers and workers > gpus > 0:
        raise ConfigError(
            f"Each worker needs a GPU of its own, and this machine has {gpus}. Lower --workers."
        )
    count = workers or gpus or (1 if config.resources.gpus else config.resources.workers_per_node)

    def batches_of(rank: int) -> Iterator[Any]:
        # A storage of its own, since a fork must not share its parent's connections.
        catalog, make_task = Catalog(open_storage(run)), functools.partial(task_with_data, data=data)
        with restored(config, catalog, manifest, make_task, rank=rank, workers=count) as (workload, _):
            yield from map(form.encode, outputs(workload, rank, count))

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with _in_turn(batches_of, count) as batches, written_whole(path) as file:
        form.write(batches, file)


@contextlib.contextmanager
def _in_turn(produce: Callable[[int], Iterator[Any]], count: int) -> Iterator[Iterator[Any]]:
    """One item of each worker after another, until the first has no more."""
    context = multiprocessing.get_context("fork")  # This process has imported torch, and used no device.
    importlib.import_module(torch_private.COMPILER_MODULE)  # Or each worker's optimizer would, for seconds.
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            pipes.append(ours)
            processes.append(context.Process(target=_work, args=(produce, rank, theirs, pipes)))
            processes[-1].start()
            theirs.close()
        yield _received(processes, pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _received(processes: Sequence[BaseProcess], pipes: Sequence[Connection]) -> Iterator[Any]:
    def receive(rank: int) -> Any:
        try:
            item = pipes[rank].recv()
        except (EOFError, OSError):
            processes[rank].join(5.0)
            raise FatalError(f"Worker {rank} ended with code {processes[rank].exitcode}.") from None
        if isinstance(item, Exception):
            raise item
        return item

    for rank in itertools.cycle(range(len(pipes))):
        if (item := receive(rank)) is None:
            break
        yield item
    # Had the workers built datasets of different lengths, rows would be missing or out of order.
    if any(receive(other) is not None for other in range(len(pipes)) if other != rank):
        raise FatalError(
            "The workers' datasets differ in length. Build the same in each, or use --workers 1."
        )


def _work(
    produce: Callable[[int], Iterator[Any]], rank: int, pipe: Connection, others: Sequence[Connection]
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in others:
        other.close()  # So that a write fails once the writing process is gone.
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            for item in produce(rank):
                pipe.send(item)
            sys.stdout.flush()
            pipe.send(None)
        except ConfigError as error:
            pipe.send(ConfigError(str(error)))
        except (FatalError, StorageError) as error:
            pipe.send(FatalError(str(error)))
        except Exception:
            pipe.send(FatalError(traceback.format_exc().rstrip()))
