"""An error does not cost the steps before it, and nothing optional holds up a save."""

import subprocess
import sys
import threading

import pytest
import torch

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.ailing import Ailing
from tests.support.tasks.small import Regression
from trainer.checkpoint.upload import Upload
from trainer.errors import ConfigError
from trainer.storage import StorageError
from trainer.storage.directory.backend import DirectoryStorage


@pytest.mark.parametrize("processes", [0, 1])
def test_a_poisoned_sample_is_named_and_the_step_before_it_is_saved(make_run, processes):
    run = make_run(steps=205, train={"loader_workers": processes, "micro_batch_size": 5})
    with pytest.raises(OSError, match="truncated"):
        run.fit_task(Ailing, ailment="poisoned sample")
    (failure,) = run.folder.latest_submission().failures()
    assert "sample 2003 of train_data" in failure.message
    assert (failure.step, run.checkpoint_steps()) == (201, [200])


class Halfway(Regression):
    def after_step(self, step):
        assert step < 7


def hold_uploads_until_awaited():
    awaited = threading.Event()

    def write(storage, key, data, real=DirectoryStorage.write, **options):
        if key.endswith(".safetensors"):
            awaited.wait()
        real(storage, key, data, **options)

    def wait(upload, seconds, real=Upload.wait):
        awaited.set()
        real(upload, seconds)

    DirectoryStorage.write, Upload.wait = write, wait


@pytest.mark.parametrize("workers", [1, 2])
def test_a_state_that_a_hook_has_half_changed_is_not_saved_but_the_save_under_way_is(make_run, workers):
    run = make_run(checkpoint={"permanent_every": "5 steps"})
    assert fit_on(workers, Halfway, run.spec | {"args": {}}, hold_uploads_until_awaited) == [1] * workers
    failures = run.folder.latest_submission().failures()
    assert {(failure.step, "AssertionError" in failure.message) for failure in failures} == {(7, True)}
    assert run.checkpoint_steps() == [5]


def test_what_is_saved_after_an_error_resumes_to_the_same_bits(make_run):
    run = make_run(args={"faults": [{"at": "loss", "step": 17, "do": "raise"}]})
    with pytest.raises(ValueError, match="told to fail"):
        run.fit()
    assert run.checkpoint_steps() == [16]
    run.fit()
    assert_same_bits(run.state(), run.undisturbed().state())


def previewing(files):
    return type("Previewing", (Regression,), {"preview": lambda *_: files})


def test_a_preview_of_any_name_is_written(make_run):
    names = ["x" * 255 + ".png", "x" * 256 + ".png", "é/" * 3000 + "a.txt", 7]
    (run := make_run(steps=2)).fit_task(previewing(dict.fromkeys(names, b"data")))
    assert sorted(entry.key[-3:] for entry in run.folder.storage.list("previews")) == [
        "2/7",
        "png",
        "png",
        "txt",
    ]


@pytest.mark.parametrize("trouble", ["refused", "stuck"])
def test_previews_and_events_that_cannot_be_written_hold_up_no_checkpoint(make_run, monkeypatch, trouble):
    met, over = set(), threading.Event()

    def write(storage, key, data, real=DirectoryStorage.write, **options):
        if key.startswith(("previews", "events")):
            met.add(key[:6])
            over.wait(None if trouble == "stuck" else 0)
            raise StorageError("no")
        real(storage, key, data, **options)

    monkeypatch.setattr(DirectoryStorage, "write", write)
    monkeypatch.setattr("trainer.reporting.reporter.SECONDS_FOR_EXTRAS", 0.2)
    monkeypatch.setattr("trainer.storage.publisher.Publisher.close.__defaults__", (0.1,))
    run = make_run(steps=4, validation={"every": "2 steps"})
    try:
        assert run.fit_task(previewing({"a.txt": "text"})).state == "succeeded"
    finally:
        over.set()
    assert (len(met), run.checkpoint_steps()[-1]) == (2, 4)


@pytest.mark.parametrize(
    ("hook", "returned", "words"),
    [
        ("preview", {"grid.png": torch.zeros(2)}, "preview.. must give 'grid.png' as bytes or text"),
        ("preview", None, "preview.. must return a dict"),
        ("evaluate", {"masks": [object()]}, "evaluate.. must return .* but 'masks' is"),
    ],
)
def test_a_bad_value_is_named_where_it_is_returned_and_the_step_is_saved(make_run, hook, returned, words):
    run = make_run(validation={"every": "7 steps"})
    with pytest.raises(ConfigError, match=words):
        run.fit_task(type("Mistaken", (Regression,), {hook: lambda *_: returned}))
    assert run.checkpoint_steps() == [7]


LARGE_BATCHES = """
import sys, torch, trainer
class Large(trainer.Task):
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)
        collate = {"default": None, "own": torch.vstack}[sys.argv[2]]
        self.train_data = trainer.Source([torch.zeros(6 * 2**20)] * 8, collate=collate)
    def loss(self, batch, source):
        return self.model(batch[:, :1]).mean()
train = {"duration": "2 steps", "batch_size": 4, "loader_workers": 1}
trainer.fit(Large, name="probe", storage=sys.argv[1], train=train)
"""


@pytest.mark.parametrize(
    "collate",
    [pytest.param("own", marks=pytest.mark.services), pytest.param("default", marks=pytest.mark.long)],
)
def test_a_batch_too_large_for_shared_memory_is_one_error_that_names_the_keys(make_run, collate):
    run, small = make_run(), 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    program = [sys.executable, "-c", LARGE_BATCHES, run.spec["storage"], collate]
    subprocess.run(["unshare", "--mount", "sh", "-c", small, "sh", *program], timeout=180)
    status = run.status()
    assert (status.state, status.error.kind) == ("failed", "fatal")
    assert (
        "kubernetes.shared_memory" in status.error.message and "train.loader_workers" in status.error.message
    )
