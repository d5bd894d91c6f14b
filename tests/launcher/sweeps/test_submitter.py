"""Real sweeps on this box. Most trials are scripts, which start faster than tasks."""

import json
import signal

import pytest

from launcher import Run
from tests.support.commands import invoke
from tests.support.runs import assert_same_bits, wait_until
from tests.support.scripts import as_script
from tests.support.written_runs import ended, new_submission
from trainer.errors import ConfigError
from trainer.storage import open_storage

TRIAL = """
import os, pathlib, sys, time
notes, kind = pathlib.Path(sys.argv[1]), os.environ["KIND"]
with (notes / "started").open("a") as file:
    print(kind, "frozen", file=file)
while kind.startswith("held") and (notes / "hold").exists():
    time.sleep(0.05)
sys.exit(kind == "bad")
"""


def sweep_of(make_run, kinds, parallel, **changes):
    run = as_script(make_run(held=True, recovery={"max_failures": 0}, **changes), source=TRIAL)
    run.change(sweep={"grid": {"env.KIND": kinds}, "parallel": parallel})
    return run


def states(run):
    status = run.status_json()
    return status["state"], [trial["state"] for trial in status["trials"]]


@pytest.mark.services
def test_a_failed_trial_stops_no_other_and_a_second_submit_resumes_and_adds(make_run):
    run = sweep_of(make_run, ["bad", "good", "held", "late"], parallel=1)
    run.start()
    run.wait_for(lambda: len(run.noted("started")) == 3, "the third trial")
    assert "submitted by another process" in run.submit(expect=2).stderr
    assert "is live" in run.launcher("delete", "--yes", expect=2).stderr
    run.launcher("cancel")
    assert run.process.wait() == 1 and not run.processes()
    assert states(run) == ("failed", ["failed", "succeeded", "cancelled", "cancelled"])

    run.change(sweep={"grid": {"env.KIND": ["held", "new", "good"]}})
    (scores := open_storage(f"{run.spec['storage']}/.sweeps/probe/scores")).write(
        "probe-KIND_bad.json", b"{}"
    )
    scores.write("probe-KIND_good.json", b"{}")
    run.append_to_task("\n# Edited")
    run.start()
    run.wait_for(lambda: len(run.noted("started")) == 4, "the resumed trial")
    script = run.path.with_name(run.spec["script"][0])
    script.write_text(script.read_text().replace("frozen", "edited"))
    run.finish()
    assert states(run) == ("succeeded", ["succeeded"] * 3)
    assert run.noted("started") == [f"{kind} frozen" for kind in ("bad", "good", "held", "held", "new")]
    assert len(json.loads(run.launcher("compare", "--json").stdout)) == 4
    assert [entry.key for entry in scores.list()] == ["probe-KIND_good.json"]
    assert "The code has changed since 2 of the trials" in run.output()
    with pytest.raises(ConfigError, match="probe is a sweep"):
        invoke("logs", run.folder.url)


def test_a_run_that_only_has_a_trials_name_is_not_taken_over(make_run):
    run = sweep_of(make_run, ["good"], parallel=1)
    ended(new_submission(run.spec["storage"], "probe-KIND_good"), {})
    with pytest.raises(ConfigError, match="is no run of this sweep"):
        invoke("submit", run.path)


@pytest.mark.long
@pytest.mark.parametrize(("number", "state"), [(signal.SIGINT, "cancelled"), (signal.SIGTERM, "preempted")])
def test_a_signal_to_the_submitter_stops_the_live_trials_and_starts_no_other(make_run, number, state):
    run = sweep_of(make_run, ["held1", "held2", "late"], parallel=2)
    run.start()
    run.wait_for(lambda: len(run.noted("started")) == 2, "two trials")
    run.process.send_signal(number)
    assert run.process.wait() == 1 and not run.processes()
    assert states(run) == (state, [state, state, "pending"])


@pytest.mark.long
def test_a_detached_sweep_in_a_bucket_goes_on_by_itself_and_is_deleted_whole(make_run, minio_bucket):
    run = sweep_of(make_run, ["held", "late"], parallel=1, storage=minio_bucket.url)
    run.submit("--detach")
    assert states(run)[0] == "running"
    run.release()
    wait_until(lambda: states(run) == ("succeeded", ["succeeded"] * 2), "its end")
    run.launcher("delete", "--yes")
    assert run.folder.storage.list() == [] and "no runs" in run.launcher("list").stdout


@pytest.mark.long
def test_halving_stops_a_poor_trial_at_its_validation_on_all_its_workers(make_run):
    best = {"every": "5 steps", "best": [{"metric": "loss", "mode": "min"}]}
    run = make_run(validation=best, resources={"workers": 2})
    calm = run.undisturbed().state()
    run.change(sweep={"grid": {"train.optimizer.lr": [0.01, 1e-6]}, "halving": {"after": 2}})
    assert "1 succeeded, 1 stopped early" in run.submit().stdout
    assert "2 have finished" in run.submit().stdout
    poor = Run(f"{run.spec['storage']}/probe-lr1e-06").status()
    assert (poor.step, poor.checkpoint_step, poor.stopped_early) == (10, 10, True)
    run.spec["name"] = "probe-lr0.01"
    assert_same_bits(run.state(), calm)
