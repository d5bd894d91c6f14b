"""The commands, as a user meets them on one box."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
import safetensors.torch

from tests.support.commands import launcher
from tests.support.groups import train_probe_on
from tests.support.runs import LAUNCHER, assert_same_bits, wait_until

BEST = {"every": "10 steps", "best": [{"metric": "loss", "mode": "max"}]}


def test_a_new_user_trains_the_starter_beside_modules_named_like_ours(tmp_path):
    folder = tmp_path / "my project é"
    launcher("init", str(folder), cwd=tmp_path)
    (folder / "trainer.py").write_text("raise SystemExit('the wrong trainer')")
    (folder / "components").mkdir()
    (folder / "components" / "__init__.py").write_text("raise SystemExit('the wrong components')")
    output = launcher("submit", "spec.yaml", cwd=folder, env=os.environ | {"PYTHONPATH": "."}).stdout

    assert "samples/s" in output and "\x1b" not in output
    status = json.loads(launcher("status", "runs/spirals", "--json", cwd=folder).stdout)
    assert (status["state"], status["world_size"], status["error"]) == ("succeeded", 2, None)
    assert status["validation"]["accuracy"] > 0.95
    assert re.search(r"spirals +succeeded +192/192", launcher("list", cwd=folder).stdout)
    assert "has finished" in launcher("submit", "spec.yaml", cwd=folder).stdout
    refusal = launcher("submit", "spec.yaml", "--set", "train.seed=1", cwd=folder, expect=2).stderr
    assert "train.seed was 0 and is now 1" in refusal


def test_a_task_that_needs_its_own_components_is_told_to_rename_them(make_run):
    run = make_run()
    (run.path.parent / "components.py").write_text("Block = 1")
    task = run.path.parent / "probe.py"
    task.write_text(f"from components import Block\n{task.read_text()}")
    assert "Rename yours" in run.submit(expect=2).stderr


def test_export_and_evaluate_use_the_checkpoint_asked_for(make_run, tmp_path):
    run = make_run(validation=BEST)
    run.fit()
    run.launcher("export", "-o", tmp_path / "new" / "best.safetensors", "--checkpoint", "best")
    step = run.status().best["loss"].step
    assert step < 30
    assert_same_bits(
        safetensors.torch.load_file(tmp_path / "new" / "best.safetensors"), run.state("best")["model"]
    )

    (logged,) = (row["scores"] for row in run.history("validation") if row["step"] == step)
    evaluated = json.loads(run.launcher("evaluate", "--checkpoint", step, "--json").stdout)
    assert evaluated == {"step": step, "validation": logged}
    assert "The run has steps" in run.launcher("export", "-o", "x", "--checkpoint", 7, expect=2).stderr
    assert "best loss" in run.launcher("checkpoints").stdout

    shard = next(entry.key for entry in run.folder.storage.list("checkpoints") if "shard" in entry.key)
    run.folder.storage.write(shard, b"short")
    assert "DAMAGED" in run.launcher("checkpoints", "--verify", expect=1).stdout


def test_a_terminal_shows_a_bar_and_ctrl_c_saves_and_leaves_no_process(make_run):
    run = make_run(held=True, resources={"workers": 2}, train={"loader_workers": 1})
    terminal, device = pty.openpty()
    environment = run.environment() | {"TERM": "xterm", "COLUMNS": "160"}
    run.spawn([LAUNCHER, "submit", str(run.path)], stdout=device, stderr=device, env=environment)
    os.close(device)
    screen = bytearray()

    def read_screen():
        try:
            screen.extend(os.read(terminal, 2**16))
        except OSError:
            return None
        return screen.decode(errors="replace")

    bar = r"━.*\d+/60  loss [\d.]+  [\d,]+ samples/s, [\d,]+ tokens/s, [\w ]+ left"
    wait_until(lambda: re.search(bar, read_screen()), "the bar")
    listening = [c for process in run.processes() for c in process.net_connections() if c.status == "LISTEN"]
    assert listening and {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert "is live" in run.submit(expect=2).stderr
    os.killpg(run.process.pid, signal.SIGINT)
    wait_until(lambda: read_screen() is None, "the terminal to close")
    os.close(terminal)

    assert run.process.wait() == 1
    assert not run.processes()
    assert (run.status().state, run.checkpoint_steps()) == ("cancelled", [run.last_step()])
    run.release()
    run.fit()
    run.assert_ended_as_if_undisturbed()


def test_a_detached_run_can_be_followed_and_cancelled(make_run):
    run = make_run(held=True)
    run.submit("--detach")
    following = subprocess.Popen(
        [LAUNCHER, "logs", "-f", run.path], stdout=subprocess.PIPE, text=True, env=run.environment()
    )
    assert any("step 5/60" in line for line in following.stdout)
    assert run.status_json()["state"] == "running"
    assert "is cancelled, with a checkpoint of step" in run.launcher("cancel").stdout

    assert f"Run cancelled at step {run.last_step()}" in following.communicate(timeout=60)[0]
    assert not run.processes()
    assert "is not live" in run.launcher("cancel").stdout


@pytest.mark.services
@pytest.mark.parametrize(
    ("bitwise", "workers_after"), [(False, 3), pytest.param(True, 2, marks=pytest.mark.long)]
)
def test_a_run_killed_with_sigkill_and_resubmitted_ends_bit_identical(make_run, bitwise, workers_after):
    settings = {
        "train": {"bitwise": bitwise},
        "resources": {"workers": 3},
        "checkpoint": {"every": "7 steps"},
    }
    run = make_run(held=True, steps=30, **settings)
    run.start()
    run.wait_for(lambda: run.checkpoint_steps() and run.last_step() > 10, "a checkpoint")
    if bitwise:
        run.kill_all()
    else:
        run.process.kill()
        wait_until(lambda: not run.processes(), "the run's processes to die with their submit")
    assert (run.status().state, run.status().error.kind) == ("failed", "lost")
    run.release()
    run.submit("--set", f"resources.workers={workers_after}")

    assert 0 < run.events("restored")[0]["step"] < 30
    assert [row["step"] for row in run.history()] == list(range(5, 31, 5))
    assert_same_bits(run.state(), train_probe_on(3, make_run(steps=30, **settings)).state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["validate", "absent.yaml"], "absent.yaml"),
        (["status", "nowhere"], "neither a spec file nor a run's folder"),
        (["logs", "spec.yaml"], "There is no run at"),
        (["submit", "spec.yaml", "--scheduler", "pbs"], "There is no scheduler 'pbs'"),
        (["submit", "spec.yaml", "--set", "resources.gpus=2"], "asks for 2 GPUs, and this machine has 0"),
        (["submit", "spec.yaml", "--set", "storage=spec.yaml/runs"], "spec.yaml/runs"),
        (["submit", "spec.yaml", "--set", "train.duraton=1"], "duration"),
    ],
)
def test_a_mistake_gets_exit_2_and_its_cause(make_run, arguments, message):
    run = make_run()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert message in launcher(*arguments, cwd=run.path.parent, expect=2, env=environment).stderr
    assert run.status() is None


def test_a_dry_run_writes_nothing(make_run):
    run = make_run()
    assert f"{run.folder.url} 1" in run.submit("--dry-run").stdout
    assert not (run.root / "runs").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["validate", "spec.yaml"], ["status", "spec.yaml"]])
def test_quick_commands_import_nothing_heavy(make_run, arguments):
    run = make_run(steps=3)
    run.fit()
    command = [sys.executable, "-X", "importtime", "-m", "launcher", *arguments]
    report = subprocess.run(command, cwd=run.path.parent, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"torch", "numpy", "boto3", "rich", "ray", "kubernetes", "docker"})


def test_ctrl_c_while_the_nodes_still_start_cancels_quietly(make_run):
    run = make_run(held=True, resources={"nodes": 2})
    run.start()
    run.wait_for(run.agents, "an agent")
    run.process.send_signal(signal.SIGINT)

    assert run.process.wait(120) == 1
    assert run.status().state == "cancelled"
    assert "Traceback" not in run.output() and not run.processes()
