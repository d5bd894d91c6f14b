import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from launcher.testing import SchedulerConformance
from launcher.testing.site import undisturbed_weights
from tests.cluster.testbeds import slurm_cluster
from tests.support.runs import signal_family, wait_until
from tests.support.sharded_runs import test_two_nodes_that_hold_a_shard_each_end_like_one_undisturbed_worker  # noqa: F401
from trainer.run.folder import RunFolder
from trainer.run.journal import read_events
from trainer.run.records import BadNode
from trainer.storage import open_storage

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("hosts"), pytest.mark.timeout(1800)]


@pytest.fixture
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def site(slurm, tmp_path):
    site = slurm.site(tmp_path / "it's 100%j mine")
    yield site
    site.close()
    for log in sorted(site.folder.glob("runs/*/slurm/*.log")):
        print(f"==> {log.name}\n{log.read_text()}")


class TestSlurm(SchedulerConformance):
    pass


def wait_until_forgotten(slurm):
    wait_until(lambda: not slurm.run("squeue", "-h", "-t", "all"), "SLURM to forget all jobs")


@pytest.mark.long
def test_one_submit_outlasts_a_time_limit_and_power_cuts_and_grows(slurm, site, tmp_path):
    steps = 800
    site.write_spec(
        steps=steps,
        nodes="1-3",
        args={"pause": 1.0},
        resources={"cpus": 4},
        slurm={"time": "1:00:00", "setup": ["export FROM_SETUP=yes"]},
        setup=['test "$FROM_SETUP" = yes'],
    )
    slurm.run("scontrol", "update", "NodeName=n[1-3]", "State=DRAIN", "Reason=test")
    site.submit()
    assert "PENDING" in site.status()["reason"]
    site.launcher("scale", site.spec, 2)
    slurm.run("scontrol", "update", "NodeName=n[1-2]", "State=RESUME")
    status = site.wait_for_training(workers=2)
    slurm.run("scontrol", "update", "NodeName=n3", "State=RESUME")

    def wait_for_new_group(workers):
        generation = status["generation"]
        formed = site.wait_until(lambda s: s["generation"] > generation and s["world_size"] == workers)
        return site.wait_for_training(workers, beyond=formed["step"])

    (first,) = slurm.jobs()
    slurm.run("scontrol", "update", f"JobId={first}", "TimeLimit=2")
    status = wait_for_new_group(workers=2)
    ((second, (batch_host, _)),) = slurm.jobs().items()
    assert second != first

    slurm.cut_power(batch_host)
    status = wait_for_new_group(workers=1)
    wait_until(lambda: slurm.jobs().keys() - {second}, "a job after the loss of the batch host")
    slurm.boot()
    status = wait_for_new_group(workers=2)

    site.launcher("scale", site.spec, 3)
    status = wait_for_new_group(workers=3)
    jobs = slurm.jobs()
    assert len(jobs) > 1

    third = min(jobs)
    slurm.cut_power(lost := jobs[third][-1])
    wait_for_new_group(workers=2)
    wait_until(lambda: lost not in slurm.jobs()[third], "SLURM to drop the node from the job")
    site.wait_for_training(workers=2, beyond=site.status()["step"] + 5)
    assert third in slurm.jobs()

    site.hurry()
    final = site.wait_until(lambda s: s["state"] == "succeeded")
    assert final["submission"] == 1
    wait_until(lambda: not slurm.jobs("RUNNING,PENDING"), "the queue to empty")
    assert site.weights() == undisturbed_weights(tmp_path / "undisturbed", steps)
    events = read_events(open_storage(final["url"]))
    assert "preempted" in [event["kind"] for event in events]
    assert final["ledger"]["steps_redone"] == 0
    log = min(Path(final["url"], "slurm").glob("*.log"), key=lambda path: len(path.name)).read_text()
    assert {first, second, third} <= set(map(int, re.findall(r"Job (\d+) starts", log)))


def test_a_job_that_may_not_shrink_says_so_and_takes_its_idle_node_back(slurm, site):
    def agents():
        steps = slurm.run("squeue", "--steps", "-h", "-o", "%j %N").splitlines()
        return sorted(step.split()[1] for step in steps if step.startswith("agent"))

    def most_nodes_of_successors():
        shown = [slurm.run("scontrol", "show", "job", job) for job in slurm.jobs("PENDING")]
        return [re.search(r"NumNodes=(?:\d+-)?(\d+)", text)[1] for text in shown]

    settings = slurm.state / "etc" / "slurm.conf"
    settings.write_text(
        settings.read_text().replace("batch_sched_delay", "disable_job_shrink,batch_sched_delay")
    )
    slurm.run("scontrol", "reconfigure")
    # The agents need not get as far as training.
    site.write_spec(nodes="1-2", setup=["sleep 600"])
    site.submit()
    wait_until(lambda: len(agents()) == 2 and most_nodes_of_successors() == ["2"], "a job and its successor")
    before = slurm.jobs()

    site.launcher("scale", site.spec, 1)
    wait_until(lambda: "stay allocated and idle" in site.logs(), "word of the refusal")
    wait_until(lambda: len(agents()) == 1 and most_nodes_of_successors() == ["1"], "a smaller successor")
    site.launcher("scale", site.spec, 2)
    wait_until(lambda: len(agents()) == 2, "the idle node to be used again")
    assert slurm.jobs() == before


@pytest.mark.long
def test_nodes_that_are_set_aside_are_released_replaced_and_excluded(slurm, site):
    def set_aside(machine):
        submission.set_aside(BadNode(node=machine, host="alias", machine=machine, fault="audit", message=""))

    def excluded_by_successors():
        rows = [
            row.split("|") for row in slurm.run("squeue", "-h", "-t", "PD", "-o", "%A|%E|%x").splitlines()
        ]
        return {
            int(job): slurm.run("scontrol", "show", "hostnames", hosts).split() if hosts else []
            for job, dependency, hosts in rows
            if dependency.startswith("afterany")
        }

    # The agents need not get as far as training.
    site.write_spec(nodes="1-2", setup=['echo "runs on $LAUNCHER_MACHINE."; sleep 600'])
    site.submit()
    submission = RunFolder(open_storage(site.status()["url"])).latest_submission()
    wait_until(lambda: site.logs().count("runs on n") >= 2, "two agents")
    (successor,) = wait_until(excluded_by_successors, "a successor")
    ((first, (batch_host, other)),) = slurm.jobs().items()
    (spare,) = {"n1", "n2", "n3"} - {batch_host, other}
    assert f"[{other}] runs on {other}." in site.logs()

    set_aside(other)
    wait_until(lambda: sorted(slurm.jobs().values()) == sorted([[batch_host], [spare]]), "a replacement")
    assert excluded_by_successors() == {successor: [other]}

    # A job with no other node ends, and the one that takes over avoids both.
    set_aside(batch_host)
    wait_until(lambda: first not in slurm.jobs("RUNNING,COMPLETING"), "the first job to end")
    both = sorted([batch_host, other])
    wait_until(lambda: both in excluded_by_successors().values(), "a new successor")
    assert {host for hosts in slurm.jobs().values() for host in hosts} == {spare}
    assert all(f"counts {host} as missing" in site.logs() for host in both)
    assert site.status()["state"] == "pending"


@pytest.mark.long
def test_a_batch_host_that_is_set_aside_stays_with_its_job_and_is_replaced(slurm, site):
    site.write_spec(nodes="1-2", setup=["sleep 600"])
    site.submit()
    submission = RunFolder(open_storage(site.status()["url"])).latest_submission()
    wait_until(lambda: slurm.jobs("PENDING") and slurm.jobs(), "a job and its successor")
    ((first, hosts),) = slurm.jobs().items()
    submission.set_aside(BadNode(node="a", host="a", machine=hosts[0], fault="slow", message=""))
    wait_until(lambda: len(slurm.jobs()) == 2, "a replacement")
    wait_until(lambda: "stays allocated" in site.logs(), "word of the batch host")
    assert slurm.jobs()[first] == hosts


def test_a_preempted_run_comes_back_and_one_ended_with_scancel_does_not(slurm, site):
    site.write_spec(args={"pause": 0.5})
    site.submit()
    site.wait_for_training(workers=1)
    urgent = ["--parsable", "-p", "urgent", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 900"]
    rival = slurm.run("sbatch", *urgent).strip()
    preempted = site.wait_until(lambda s: s["state"] == "preempted" and "PENDING" in (s["reason"] or ""))
    assert preempted["requeued"]
    assert preempted["checkpoint_step"] == preempted["step"]

    slurm.run("scancel", rival)
    site.wait_for_training(workers=1, beyond=preempted["step"])
    slurm.run("scancel", *slurm.jobs())
    wait_until_forgotten(slurm)
    status = site.status()
    assert (status["state"], status["submission"]) == ("cancelled", 1)
    assert status["checkpoint_step"] == status["step"] > preempted["step"]


def test_jobs_that_never_train_say_why_even_once_slurm_has_forgotten_them(slurm, site, tmp_path):
    site.write_spec(slurm={"partition": "nowhere"})
    assert "nvalid partition" in site.submit(expect=2).stderr
    assert "There is no run" in site.launcher("status", site.spec, expect=2).stderr

    held, comment = slurm.site(tmp_path / "held"), "a \"b\" 'c' \\ # --partition=urgent $(d)"
    held.write_spec(resources={"gpus": 2}, slurm={"directives": {"hold": True, "comment": comment}})
    held.submit()
    assert "JobHeld" in held.status()["reason"]
    assert slurm.run("squeue", "-h", "-o", "%P|%b|%k") == f"main|gres:gpu:2|{comment}\n"
    slurm.run("scancel", *slurm.jobs("PENDING"))

    site.write_spec(slurm={"setup": ["no-such-module load cuda"]})
    site.submit()
    wait_until_forgotten(slurm)
    assert held.status()["state"] == "cancelled"
    assert (status := site.status())["state"] == "failed"
    assert "no-such-module: command not found" in status["error"]["message"]
    assert "no-such-module: command not found" in site.logs()


@pytest.mark.long
def test_a_sweep_finishes_after_its_submitter_was_killed_and_started_again(slurm, site, tmp_path):
    sweep = {"grid": {"train.optimizer.lr": [1e-3, 1e-2, 1e-1]}, "parallel": 2}
    site.write_spec(steps=200, args={"pause": 1.0}, sweep=sweep)
    command = [*site.prefix, sys.executable, "-m", "launcher", "submit", site.spec, "--scheduler=slurm"]
    submitter = subprocess.Popen(command, cwd=site.folder, env=os.environ | site.environment)

    def status():
        return json.loads(site.launcher("status", site.spec, "--json", expect=None).stdout or "{}")

    def states():
        return [trial["state"] for trial in status().get("trials", ())]

    try:
        wait_until(lambda: states() == ["running", "running", "pending"], "two live trials")
    finally:
        signal_family(psutil.Process(submitter.pid), signal.SIGKILL)
        submitter.wait()
    assert len(slurm.jobs()) == 2
    assert "No process is submitting" in site.launcher("status", site.spec).stdout

    with ThreadPoolExecutor() as pool:
        second = pool.submit(site.submit)
        wait_until(lambda: not status()["unattended"], "the second submitter")
        site.hurry()
    assert "0 have finished and 2 are live" in second.result().stdout
    assert states() == ["succeeded"] * 3
    adopted = site.folder / "runs" / "Trial_run.1-lr0.001"
    assert RunFolder(open_storage(str(adopted))).latest_submission().number == 1
    site.launcher("export", adopted, "-o", path := tmp_path / "weights.safetensors")
    weights = {name: array.tobytes() for name, array in load_file(path).items()}
    assert weights == undisturbed_weights(tmp_path / "calm", 200)
