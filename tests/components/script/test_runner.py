import signal

import pytest

from tests.support.runs import signal_family, wait_until
from tests.support.scripts import as_script

FROZEN_AND_UNTOUCHED = """
import os, pathlib, sys, trainer
notes = pathlib.Path(sys.argv[1])
print(trainer.WORD, sys.argv[2:], os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"], open("data.txt").read())
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    pathlib.Path("trainer.py").write_text("WORD = 'edited'")
    sys.exit(7)
"""


def test_a_script_is_not_taken_for_the_finished_task_of_the_same_name(make_run):
    (run := make_run(steps=3)).fit()
    assert "holds the checkpoints of a task" in as_script(run).submit(expect=2).stderr


def test_a_script_restarts_from_frozen_code_with_its_arguments_as_typed(make_run):
    arguments = ["--n", "${local_rank}", "two words; $HOME"]
    run = as_script(make_run(), *arguments, source=FROZEN_AND_UNTOUCHED)
    for name, text in {"trainer.py": "WORD = 'frozen'", "data.txt": "live", ".gitignore": "*.txt"}.items():
        run.path.with_name(name).write_text(text)
    output = run.submit().stdout
    assert f"[node0/0] frozen {arguments} 1 live" in output.partition("exited with code 7")[2]
    assert (run.status().state, run.status().world_size) == ("succeeded", 1)
    assert "has finished" in run.submit().stdout
    assert "step" not in output.rpartition("\nrun ")[2].replace(str(run.root), "")
    assert run.status_json()["step"] is None
    assert not run.processes()


@pytest.mark.services
def test_a_crash_that_repeats_fails_the_run_with_the_first_real_error(make_run):
    run = as_script(make_run(resources={"nodes": 2}, recovery={"max_failures": 1}), "raise", "99")
    run.submit(expect=1)
    error = run.status().error
    assert (error.message, error.rank) == ("ValueError: the script was told to fail", 1)
    assert "train.py" in error.traceback
    assert run.faults_fired() == 2
    assert not run.processes()


@pytest.mark.services
def test_a_lost_node_costs_no_budget_and_preemption_lets_the_script_save(make_run):
    run = as_script(make_run(held=True, resources={"nodes": "1-2"}, recovery={"max_failures": 0}))
    run.start()
    before = run.wait_for_workers(2)
    run.kill_node("node0")
    after = run.wait_for_workers(2, without=before)
    run.wait_for(lambda: (run.status().state, run.status().world_size) == ("running", 2), "its status")
    run.process.send_signal(signal.SIGTERM)
    assert run.process.wait() == 1
    assert run.status().state == "preempted"
    assert run.folder.latest_submission().progress().activity == "preempted"
    assert any((run.notes / f"saved-{pid}").exists() for pid in after)
    reached = run.last_step()
    run.release()
    assert "starts at step 0" not in run.submit().stdout
    assert run.last_step() >= reached
    assert run.status().state == "succeeded"


@pytest.mark.services
def test_cancel_reaches_the_script_and_a_killed_submit_leaves_no_process(make_run):
    source = (
        "import pathlib, signal, sys, time\n"
        "note = lambda name: pathlib.Path(sys.argv[1], name).touch()\n"
        "signal.signal(signal.SIGTERM, lambda *_: (note('saved'), sys.exit(0)))\n"
        "note('up'); time.sleep(600)"
    )
    run = as_script(make_run(), source=source)
    run.start()
    run.wait_for((run.notes / "up").exists, "the script's start")
    run.launcher("cancel")
    run.process.wait()
    assert run.status().state == "cancelled"
    assert (run.notes / "saved").exists()

    (run.notes / "up").unlink()
    run.start()
    run.wait_for((run.notes / "up").exists, "the script's second start")
    run.process.kill()
    wait_until(lambda: not run.processes(), "the run's processes to end")


@pytest.mark.long
def test_a_silent_node_leaves_too_few_and_the_run_fails_after_waiting(make_run):
    source = "import os, pathlib, sys, time\npathlib.Path(sys.argv[1], 'up-' + os.environ['RANK']).touch()\n"
    recovery = {"min_nodes_timeout": 15}
    run = as_script(make_run(resources={"nodes": 2}, recovery=recovery), source=f"{source}time.sleep(600)")
    run.start()
    run.wait_for(lambda: len(list(run.notes.glob("up-*"))) == 2 and run.status().world_size, "both workers")
    signal_family(run.agents()["node0"], signal.SIGSTOP)
    run.wait_for(lambda: run.status().state == "failed", "the run to give up")
    assert "recovery.min_nodes_timeout" in run.status().error.message
    assert run.folder.latest_submission().progress().activity == "waiting for nodes"
    assert not run.folder.latest_submission().failures()
