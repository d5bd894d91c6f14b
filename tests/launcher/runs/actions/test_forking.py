import shutil
from pathlib import Path

import pytest
import torch

from launcher.runs.actions import forking
from tests.support.commands import launcher
from tests.support.runs import assert_same_bits
from tests.support.stored_runs import Idle, train
from tests.support.tasks.probe import Probe
from tests.support.tasks.small import Tokens, tied_model, tokens
from trainer.checkpoint.compare import compare
from trainer.checkpoint.restore import read_state
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog, Damaged
from trainer.run.folder import RunFolder
from trainer.run.journal import read_events, read_history
from trainer.storage import open_storage

KEPT = {"permanent_every": "10 steps"}
FORMAT_1 = Path(__file__).parents[3] / "trainer/checkpoint/format-1"


class Stepped(Tokens):
    def __init__(self, lr=0.1, gamma=0.9):
        super().__init__()
        self.lr, self.gamma = lr, gamma

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), self.lr, momentum=0.9)

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ChainedScheduler(
            [torch.optim.lr_scheduler.StepLR(optimizer, 1, self.gamma)]
        )


@pytest.fixture(autouse=True)
def _little_to_freeze(tmp_path, monkeypatch):
    """A run of `fit` has no frozen code, so its fork freezes the working directory."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def fork(parent, checkpoint, *overrides, name="fork", warn=None):
    submission = parent.latest_submission()
    stored = forking.stored_spec(submission, [*overrides, f"name={name}"], {}, warn)
    return forking.fork(submission, checkpoint, stored, "standalone", Idle(), attached=False)


def weights(run):
    return read_state(catalog := Catalog(run.storage), catalog.select("last"))["model"]


def test_an_unchanged_fork_ends_bit_identical_and_outlives_its_parent_and_its_code(make_run, tmp_path):
    best = {"every": "5 steps", "best": [{"metric": "loss", "mode": "max"}]}
    (run := make_run(validation=best, checkpoint=KEPT)).submit()
    shutil.copytree(run.folder.url, tmp_path / "parent")
    run.append_to_task("\nraise SystemExit('edited since')")
    launcher(
        "fork", "probe", "--name=twin", "--checkpoint=20", "--set=resources.workers=2", cwd=run.path.parent
    )
    launcher("delete", "probe", "--yes", cwd=run.path.parent)
    assert not Path(run.folder.url).exists()

    run.spec["name"] = "twin"
    assert compare(str(tmp_path / "parent"), run.folder.url)["differing"] == []
    status = run.status()
    assert (status.parent.url, status.parent.step, status.parent.changed) == (
        f"{run.spec['storage']}/probe",
        20,
        (),
    )
    assert [row["step"] for row in run.history()] == list(range(5, 31, 5))
    assert sorted(step for step, _, _ in run.noted_steps()[30:]) == sorted(2 * list(range(21, 31)))
    assert Catalog(run.folder.storage).select("best").step == status.best["loss"].step < 20


def test_a_fork_with_a_lower_rate_is_the_plain_loop_that_lowers_it_there(make_run):
    run = make_run(steps=20, checkpoint=KEPT)
    run.spec["train"] = {"duration": "20 steps", "batch_size": 29, "optimizer": {"name": "adam", "lr": 0.05}}
    run.fit_task(Tokens)
    train(submission := fork(run.folder, "10", "train.optimizer.lr=0.005"), Tokens)

    model, (inputs, targets) = tied_model(), tokens()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(20):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 10 else 0.005
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
    torch.testing.assert_close(weights(submission.run), dict(model.state_dict()))
    assert submission.record.parent.changed == ("train.optimizer.lr",)


def test_a_rate_that_would_do_nothing_is_refused_and_its_remedy_works(make_run):
    run = make_run(steps=20, checkpoint=KEPT, train={"schedule": {"name": "constant", "warmup": None}})
    run.fit_task(Stepped)
    for override, words in (
        ("args.lr=0.01", "rate has no effect"),
        ("train.optimizer.lr=1", "has make_optimizer"),
    ):
        with pytest.raises(ConfigError, match=words):
            train(fork(run.folder, "10", override), Stepped)
    train(submission := fork(run.folder, "10", "train.schedule.scale=0.1"), Stepped)
    rates = [row["lr"]["0"] for row in read_history(submission.run.storage) if row["kind"] == "train"]
    assert rates == pytest.approx([0.1 * 0.9**4, 0.1 * 0.9**9, 0.01 * 0.9**14, 0.01 * 0.9**19])

    train(submission := fork(run.folder, "10", "args.gamma=0.5", name="steeper"), Stepped)
    assert read_history(submission.run.storage)[2]["lr"]["0"] == pytest.approx(0.1 * 0.9**10 * 0.5**4)
    with pytest.raises(ConfigError, match="would train no step"):
        train(fork(run.folder, "10", "train.duration=5 steps", name="short"), Stepped)
    with pytest.raises(ConfigError, match="exists already"):
        fork(run.folder, "20", name="short")

    run.change(train={"duration": "21 steps"})
    run.fit_task(Stepped, lr=0.01)
    assert any("rate has no effect" in event["message"] for event in read_events(run.folder.storage))


def test_a_run_that_stopped_early_goes_on_in_a_fork_with_new_settings(make_run):
    best = [{"metric": "loss", "mode": "max"}]
    run = make_run(validation={"every": "5 steps", "best": best, "early_stop": {"patience": 1}})
    stopped = run.fit().progress.step
    assert train(fork(run.folder, "last", name="same"), Probe).progress.step == stopped < 30
    assert train(fork(run.folder, "last", "train.optimizer.lr=0.001"), Probe).progress.step > stopped


@pytest.mark.parametrize(
    ("arguments", "name", "words"),
    [
        (["last", "train.seed=1"], "fork", "place in the data, but train.seed was 0 and is now 1"),
        (["last", "train.optimizer.lr=1"], "fork", "would train no step"),
        (["last", "train.init_from=."], "fork", "init_from would have no effect"),
        (["last", "sweep.grid.train.seed=[1]"], "fork", "A sweep needs a spec file"),
        (["7"], "fork", "The run has steps 3"),
        (["last"], "probe", "needs another name"),
        (["last"], "../out", "must be safe as a folder's name"),
        (["last"], "notes", "holds files of something else"),
    ],
)
def test_a_fork_that_is_refused_leaves_everything_as_it_was(make_run, arguments, name, words):
    (run := make_run(steps=3)).fit()
    (runs := open_storage(run.spec["storage"])).write("notes/checkpoints/mine.pt", b"")
    before = runs.list()
    with pytest.raises(ConfigError, match=words):
        fork(run.folder, *arguments, name=name)
    assert runs.list() == before


def test_a_damaged_checkpoint_is_not_forked(make_run):
    (run := make_run(steps=3)).fit()
    (shard,) = (entry.key for entry in run.folder.storage.list() if entry.key.endswith("00000.safetensors"))
    run.folder.storage.write(shard, run.folder.storage.read(shard)[:-1] + b"?")
    with pytest.raises(Damaged, match="does not match its checksum"):
        fork(run.folder, "last")
    assert open_storage(run.spec["storage"]).folders() == ("probe",)


def test_secrets_come_from_the_environment_or_are_missed_by_name(make_run, monkeypatch):
    (run := make_run(steps=3, env={"A_TOKEN": "first", "B_TOKEN": "second"})).fit()
    monkeypatch.setenv("A_TOKEN", "renewed")
    stored = forking.stored_spec(run.folder.latest_submission(), [], {}, (warnings := []).append)
    assert stored.spec.secrets() == {"A_TOKEN": "renewed"} and "had the secrets B_TOKEN," in warnings[0]


def test_a_run_of_format_1_is_forked_into_a_bucket(tmp_path, moto_bucket):
    parent = RunFolder(open_storage(str(shutil.copytree(FORMAT_1, tmp_path / "runs/old"))))
    submission = fork(parent, "last", f"storage={moto_bucket.url}")
    assert submission.run.url == f"{moto_bucket.url}/fork"
    assert submission.record.code == parent.latest_submission().record.code
    assert_same_bits(weights(submission.run), weights(parent))
