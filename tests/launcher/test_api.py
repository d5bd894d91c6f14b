import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import launcher
from components.worker import drill_notes
from launcher.spec.starter import write_starter
from tests.support.runs import assert_same_bits
from tests.support.written_runs import ended, new_submission
from trainer.errors import ConfigError


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return (
        dict(os.environ),
        Path.cwd(),
        list(sys.path),
        handlers,
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )


def test_a_run_is_followed_cancelled_resumed_and_exported_in_silence(make_run, monkeypatch, capfd, tmp_path):
    probe = make_run(held=True, env={"A": "${HOME}", "MY_TOKEN": "unguessable"})
    for name in ("TEST_RUN_MARK", drill_notes.VARIABLE):
        monkeypatch.setenv(name, probe.environment()[name])
    before = process_state()
    with ThreadPoolExecutor() as pool:  # As in a notebook's widget, where no signal handler may be set.
        run = pool.submit(launcher.submit, probe.path).result()
    probe.wait_for_step(12)
    with pytest.raises(TimeoutError):
        run.wait(0.1)
    with pytest.raises(ConfigError, match="is live"):
        launcher.submit(probe.path)
    assert (run.cancel().state, run.status().checkpoint_step) == ("cancelled", 12)
    assert "write ${env:HOME}" in run.notes[0]

    probe.release()
    probe.append_to_task("\n# Edited")
    run = launcher.submit(probe.path, {"train.optimizer.lr": np.float64(0.01)})
    assert run.wait().state == "succeeded" and not probe.processes()
    assert [row["step"] for row in run.history("train")] == list(range(5, 61, 5))
    exported = run.export(tmp_path)
    assert launcher.submit(probe.path).status().submission == launcher.Run(run.url).status().submission == 2
    with pytest.raises(ConfigError, match="has finished with other settings"):
        launcher.submit(probe.path, {"args.hidden": np.int64(9)})
    assert capfd.readouterr() == ("", "") and process_state() == before
    assert_same_bits(load_file(exported), dict(probe.undisturbed().state()["model"]))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"train.sead": 1}, r"the override train\.sead: train\.sead: unknown key; did you mean 'seed'"),
        ({"args.hidden": object()}, "a object cannot be stored"),
        ({"train.optimizer.lr": float("nan")}, "must be a finite number"),
        ({"sweep": {"grid": {"train.seed": [1]}}}, "A sweep is run by"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(make_run, overrides, words):
    with pytest.raises(ConfigError, match=words):
        launcher.submit((probe := make_run()).path, overrides)
    assert not Path(probe.spec["storage"]).exists()


def test_a_run_is_found_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended(new_submission(tmp_path / "runs", "first"), {"loss": 0.5})
    assert launcher.Run("first").status().validation == {"loss": 0.5}


@pytest.mark.services
def test_the_optuna_example_scores_its_runs_and_finds_them_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = runpy.run_path(Path(__file__).parents[2] / "examples/optuna_study.py")["study"]
    write_starter(tmp_path)
    spec = {"extends": tmp_path / "spec.yaml", "storage": tmp_path / "runs", "resources": {"workers": 1}}
    for _ in range(2):
        trials = study(spec, 2).trials
        runs = [launcher.Run(trial.user_attrs["run"]) for trial in trials]
        assert [(run.status().submission, run.status().validation["accuracy"]) for run in runs] == [
            (1, trial.value) for trial in trials
        ]
        assert all(len(trial.intermediate_values) == 6 and trial.value > 0.9 for trial in trials)
    assert len({trial.params["lr"] for trial in trials}) == 2
