"""Ordinary PyTorch gives a plain loop's result: on one worker, on three, and across a kill and a resume."""

import gc
import multiprocessing
import os
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import safetensors.torch
import torch
from torch.utils.data import default_collate

from tests.support.groups import fit_on
from tests.support.runs import merged
from tests.trainer.idioms import drawing, forms, keeping, optimizing, scoring  # noqa: F401
from tests.trainer.idioms.plain_loop import BATCH, STEPS, VALIDATE_EVERY, VALIDATION_BATCH, train_plainly
from tests.trainer.idioms.table import IDIOMS, RATE
from trainer import fit
from trainer.checkpoint.compare import compare
from trainer.checkpoint.restore import read_state
from trainer.offline.exporting import export
from trainer.run.catalog import Catalog
from trainer.run.folder import RunFolder
from trainer.run.journal import read_events, read_history
from trainer.storage import open_storage
from trainer.training.step import Stepper

KILLED_IN = 7
REFUSED_ON_SHARDS = {
    **{name: "joint_loss()" for name in IDIOMS if name.startswith("JointLoss")},
    **dict.fromkeys(("SecondOptimizer", "OwnObjectWithState"), "after_step() uses"),
    "AverageSwappedInForEachBatch": "outside its block",
    "EmaThatStartsLate": "copy the model",
    **dict.fromkeys(("torch-Adafactor", "no-rate"), "Adafactor"),
    "torch-Rprop": "Rprop",
    "schedule-free-wrapper": "ScheduleFreeWrapper",
    "TwoOptimizersInAList": "Muon",
    "spec-muon": "by the spec",
    "lookahead": "make_optimizer() reads the weights",
}


@pytest.fixture(scope="session")
def parent():
    """A process with no threads, to fork the workers from. So each library is imported once."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=torch.set_num_threads, initargs=[1]
    ) as pool:
        yield pool


def die_before_the_last_sum():
    """With phases, all but the last have then changed the weights."""

    def exchange(stepper, passes, *rest, real=Stepper._exchange):
        if (passes.result.plan.step, passes.is_last_phase, passes.group.rank) == (KILLED_IN, True, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(stepper, passes, *rest)

    Stepper._exchange = exchange


def spec_of(idiom, folder, name, *, bitwise):
    (folder / f"{name}-notes").mkdir(exist_ok=True)
    train = {"duration": f"{STEPS} steps", "batch_size": BATCH, "micro_batch_size": 4, "threads": 1}
    spec = {
        "name": name,
        "storage": str(folder),
        "env": {"IDIOM_NOTES": str(folder / f"{name}-notes")},
        "train": train | {"bitwise": bitwise, "optimizer": {"lr": RATE, "weight_decay": 0}},
        "validation": {"every": f"{VALIDATE_EVERY} steps", "batch_size": VALIDATION_BATCH},
        "logging": {"every": "1 step"},
    }
    return merged(spec, {"train": idiom.train, "validation": idiom.validation})


def recorded_batches(notes):
    batches = {}
    for step in range(1, STEPS + 1):
        parts = [torch.load(path) for path in sorted(notes.glob(f"{step}-*.pt"))]
        batches[step] = default_collate([sample for part in parts for sample in zip(*part, strict=True)])
    return batches


def plainly_named(weights):
    return {name.removeprefix("_orig_mod."): value for name, value in weights.items()}


def assert_like_the_plain_loop(run, task, plain, tolerance):
    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_stride=False)

    catalog = Catalog(open_storage(str(run)))
    saved, history = read_state(catalog, catalog.select("last")), read_history(catalog.storage)
    assert_close(saved["model"], plainly_named(task.model.state_dict()))
    export(catalog, catalog.select("last"), run / "export.safetensors")
    assert_close(safetensors.torch.load_file(run / "export.safetensors"), plainly_named(plain.exported))
    for name, module in vars(task).items():
        if isinstance(module, torch.nn.Module) and name != "model" and module.state_dict():
            export(catalog, catalog.select("last"), run / "part.safetensors", name)
            assert_close(safetensors.torch.load_file(run / "part.safetensors"), dict(module.state_dict()))
    assert_close([row["scores"] for row in history if row["kind"] == "validation"], plain.scores)
    rates = [sorted(set(row["lr"].values())) for row in history if row["kind"] == "train"]
    torch.testing.assert_close(rates, list(map(sorted, plain.rates)), rtol=1e-6, atol=1e-12)


def check(name, folder):
    idiom = IDIOMS[name]
    warnings.simplefilter("ignore")
    one, three = (spec_of(idiom, folder, run, bitwise=False) for run in ("one", "three"))
    calm, killed = (spec_of(idiom, folder, run, bitwise=True) for run in ("calm", "killed"))
    for spec in (three, killed):  # It must change no result, and raise no false alarm.
        spec["recovery"] = {"audit_every": "3 steps"}
    fit(idiom.task, **one)
    fit(idiom.task, **calm)
    gc.freeze()  # Or each worker's first collection would copy all of this process.
    assert fit_on(3, idiom.task, three, start_method="fork") == [0, 0, 0]
    assert fit_on(3, idiom.task, killed, die_before_the_last_sum, "fork") == [-signal.SIGKILL, 1, 1]
    fit(idiom.task, **killed)

    events = read_events(open_storage(str(folder / "killed")))
    assert [event["step"] for event in events if event["kind"] == "restored"] == [KILLED_IN - 1]
    assert [event["message"] for event in events if event["kind"] == "task"] == [] or idiom.is_warned_of
    assert compare(str(folder / "calm"), str(folder / "killed"))["differing"] == []
    recorded = recorded_batches(folder / "one-notes") if idiom.draws else None
    if recorded:
        assert len(torch.cat([batch[3] for batch in recorded.values()]).unique()) == STEPS * BATCH
    plain = train_plainly(task := idiom.task(), idiom, recorded)
    for run in ("one", "three", "killed"):
        assert_like_the_plain_loop(folder / run, task, plain, idiom.tolerance)


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_gives_the_plain_loops_result(name, parent, tmp_path):
    parent.submit(check, name, tmp_path).result()


def check_sharded(name, folder):
    """Returns the refusal, if there is one."""
    idiom = IDIOMS[name]
    warnings.simplefilter("ignore")
    spec = merged(spec_of(idiom, folder, "two", bitwise=False), {"recovery": {"audit_every": "3 steps"}})
    gc.freeze()
    if fit_on(2, idiom.task, merged(spec, {"train": {"shards": 2}}), start_method="fork") != [0, 0]:
        submission = RunFolder(open_storage(str(folder / "two"))).latest_submission()
        return submission.outcome().error.message if submission else "train.shards, by the spec"
    plain = train_plainly(
        task := idiom.task(), idiom, recorded_batches(folder / "two-notes") if idiom.draws else None
    )
    return assert_like_the_plain_loop(folder / "two", task, plain, idiom.tolerance)


@pytest.mark.long
@pytest.mark.parametrize("name", IDIOMS)
def test_on_shards_an_idiom_gives_the_plain_loops_result_or_is_refused_by_name(name, parent, tmp_path):
    refusal = parent.submit(check_sharded, name, tmp_path).result()
    words = REFUSED_ON_SHARDS.get(name)
    assert words in refusal and "train.shards" in refusal if words else refusal is None
