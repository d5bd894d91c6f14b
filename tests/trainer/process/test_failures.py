"""Which errors are tried again, and how they are shown."""

import re

import pytest
import torch

from tests.support.tasks.small import Regression
from trainer import Source


def misspelt(task, batch):
    return task.modle(batch[0])


def misshapen(task, batch):
    return task.model[3](batch[0])


def unsupported(task, batch):
    return batch[0] - True


def flaky(task, batch):
    raise RuntimeError("the service is busy")


def too_large(task, batch):
    return torch.empty(2**60, dtype=torch.uint8)


def unreadable(task, batch):
    raise OSError("stale file handle")


def wrapped(task, batch):
    try:
        unreadable(task, batch)
    except OSError as error:
        raise KeyError("sample") from error


def out_of_memory(task, batch):
    raise torch.OutOfMemoryError("CUDA out of memory")


def failure_of(run, task):
    with pytest.raises((AttributeError, RuntimeError, OSError, KeyError, TypeError)):
        run.fit_task(task)
    (failure,) = run.folder.latest_submission().failures()
    assert re.search(r'File "(.*?)"', failure.traceback)[1] == __file__
    return failure


@pytest.mark.parametrize(
    ("act", "kind"),
    [
        (misspelt, "fatal"),
        (misshapen, "fatal"),
        (unsupported, "fatal"),
        *((act, "exception") for act in (flaky, too_large, unreadable, wrapped, out_of_memory)),
    ],
)
def test_only_a_mistake_ends_the_run_and_the_users_line_comes_first(make_run, act, kind):
    task, run = Regression(), make_run()
    task.loss = lambda batch, source: act(task, batch)
    assert failure_of(run, task).kind == kind
    assert (run.folder.latest_submission().outcome() is not None) == (kind == "fatal")


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(("bad", "kind"), [(0, "fatal"), (25, "exception")])
def test_a_dataset_that_has_worked_gets_another_try(make_run, processes, bad, kind):
    class Patchy:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return tuple(None if index == bad else task.val_data[index])

    task = Regression()
    task.train_data = Source(Patchy(), shuffle=False)
    assert failure_of(make_run(train={"loader_workers": processes}), task).kind == kind


def test_a_submit_with_a_typo_starts_its_worker_once(make_run):
    run = make_run()
    run.append_to_task("\nProbe.loss = lambda self, batch, source: self.modle(batch)\n")
    output = run.submit(expect=1)
    assert len(run.events("crash")) == 1
    assert re.search(r'Traceback.*\n.*File ".*probe\.py"', output.stdout + output.stderr)


def test_a_mistake_that_only_the_backward_pass_shows_ends_the_run(make_run):
    task, run = Regression(), make_run()
    task.loss = lambda batch, source: task.model(batch[0]).detach().sum()
    with pytest.raises(RuntimeError, match="does not require grad"):
        run.fit_task(task)
    assert run.status().error.kind == "fatal"
