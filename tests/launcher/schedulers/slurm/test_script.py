import json
import subprocess
import sys

import pytest

from launcher.schedulers.slurm import script
from launcher.schedulers.slurm.script import job_name, render_script
from launcher.spec.sections.slurm import time_in_seconds
from tests.support.launches import launch_in
from trainer.errors import ConfigError


def directives_of(launch):
    lines = render_script(launch).splitlines()
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]


def srun_arguments(launch, monkeypatch):
    """Runs the script with a stand-in for Python, and returns what bash made of the last line."""
    monkeypatch.setattr(
        script, "PYTHON", (sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv))")
    )
    done = subprocess.run(["bash"], input=render_script(launch), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)[8:]


def test_the_spec_becomes_directives(tmp_path):
    launch = launch_in(
        tmp_path,
        resources={"nodes": "2-4", "gpus": 8, "cpus": 47.5, "memory": "200Gi"},
        slurm={
            "partition": "gpu",
            "account": 1234,
            "qos": "high",
            "time": "4:00:00",
            "constraint": "a100|h100",
            "gpu_type": "a100",
            "directives": {"exclusive": True, "mail-type": "FAIL", "requeue": False},
        },
    )
    assert directives_of(launch) == [
        f"--job-name={job_name(launch)}",
        *("--partition=gpu", "--account=1234", "--qos=high", "--time=4:00:00", '--constraint="a100|h100"'),
        *("--nodes=2-4", "--cpus-per-task=48", "--mem=204800M", "--gres=gpu:a100:8"),
        f"--output={tmp_path}/runs/run/slurm/{job_name(launch)}.log",
        *("--open-mode=append", "--signal=B:USR1@120", "--no-kill", "--export=ALL"),
        *("--exclusive", "--mail-type=FAIL"),
    ]


def test_a_site_that_counts_gpus_per_node_gets_no_gres(tmp_path):
    launch = launch_in(tmp_path, resources={"gpus": 4}, slurm={"directives": {"gpus-per-node": "a100:4"}})
    assert [one for one in directives_of(launch) if one.startswith("--g")] == ["--gpus-per-node=a100:4"]


def test_a_short_allocation_is_mostly_spent_training(tmp_path):
    assert "--signal=B:USR1@30" in directives_of(launch_in(tmp_path, slurm={"time": 2}))


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("5", 300), ("5:03", 303), ("4:00:01", 14401), ("1-2", 93600), ("1-2:03", 93780), ("1-0:0:9", 86409)],
)
def test_times_mean_what_they_mean_to_sbatch(time, seconds):
    assert time_in_seconds(time) == seconds


def test_each_submission_of_each_run_has_jobs_of_its_own(tmp_path):
    launches = [launch_in(tmp_path), launch_in(tmp_path, 2), launch_in(tmp_path, storage="elsewhere")]
    assert len(set(map(job_name, launches))) == 3


def test_a_path_stays_one_argument_whatever_it_holds(tmp_path, monkeypatch):
    launch = launch_in(tmp_path, storage="a b'; $(exit 9) `exit 9` \"")
    assert srun_arguments(launch, monkeypatch) == [sys.executable, *launch.agent_arguments()]


@pytest.mark.parametrize(
    ("slurm", "complaint"),
    [
        ({"partition": "gpu\n#SBATCH --exclusive"}, "one line"),
        ({"directives": {"comment": "a\nrm x"}}, "one line"),
        ({"directives": {"--exclusive": True}}, "without its dashes"),
        ({"directives": {"wra": "rm x"}}, "--wrap cannot be set here"),
        ({"directives": {"time": 5}}, "set `slurm.time`"),
        ({"directives": {"gpus": 16}}, "gpus-per-node"),
        ({"directives": {"gpus-per-task": 8}}, "gpus-per-node"),
        ({"directives": {"test-only": True}}, "could not follow"),
        ({"time": "4 hours"}, "4:00:00"),
        ({"mounts": ["/a,/b"]}, "no comma"),
    ],
)
def test_text_that_would_become_something_else_is_refused_with_its_line(tmp_path, slurm, complaint):
    with pytest.raises(ConfigError, match=rf"spec.yaml:\d+: slurm.*{complaint}"):
        launch_in(tmp_path, slurm=slurm)


def test_apptainer_runs_the_agent_in_the_image(tmp_path, monkeypatch):
    launch = launch_in(tmp_path, resources={"gpus": 1}, slurm={"container": "apptainer", "mounts": ["/data"]})
    run = launch.spec.run_url
    assert srun_arguments(launch, monkeypatch) == [
        *("apptainer", "exec", "--nv", "--env", "PYTHONNOUSERSITE=1"),
        *("--bind", f"{tmp_path}:{tmp_path},{run}:{run},/data:/data"),
        *("docker://train:1", "python", *launch.agent_arguments()),
    ]


def test_apptainer_keeps_an_image_file_where_its_cache_is_off(tmp_path, monkeypatch):
    arguments = srun_arguments(
        launch_in(tmp_path, image="a.sif", slurm={"container": "apptainer"}), monkeypatch
    )
    assert arguments[arguments.index(f"{tmp_path}/a.sif") - 1] == "--disable-cache=false"


@pytest.mark.parametrize(("setup", "unpacks"), [([], "1"), (["export APPTAINER_UNSQUASH=0"], "0")])
def test_apptainer_unpacks_the_image_unless_the_setup_says_not_to(tmp_path, monkeypatch, setup, unpacks):
    monkeypatch.setattr(script, "PYTHON", ("bash", "-c", "echo $APPTAINER_UNSQUASH"))
    text = render_script(launch_in(tmp_path, slurm={"container": "apptainer", "setup": setup}))
    assert subprocess.check_output(["bash"], input=text, text=True).strip() == unpacks


@pytest.mark.parametrize(
    ("image", "given"),
    [
        ("nvcr.io/nvidia/torch:1", "nvcr.io#nvidia/torch:1"),
        ("me/train:1", "me/train:1"),
        ("docker://localhost:5000/train", "localhost:5000#train"),
        ("dockerd://train:1", "dockerd://train:1"),
        ("/a.sqsh", "/a.sqsh"),
    ],
)
def test_pyxis_gets_the_image_in_its_own_notation(tmp_path, monkeypatch, image, given):
    launch = launch_in(tmp_path, image=image, storage="s3://bucket", slurm={"container": "pyxis"})
    assert srun_arguments(launch, monkeypatch) == [
        f"--container-image={given}",
        f"--container-mounts={tmp_path}:{tmp_path}",
        *("--container-writable", "python", *launch.agent_arguments()),
    ]


@pytest.mark.parametrize(("gpus", "visible"), [(1, "all"), (0, "unset")])
def test_pyxis_shows_gpus_to_a_run_that_asks_for_them(tmp_path, monkeypatch, gpus, visible):
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(script, "PYTHON", ("bash", "-c", "echo ${NVIDIA_VISIBLE_DEVICES-unset}"))
    text = render_script(launch_in(tmp_path, resources={"gpus": gpus}, slurm={"container": "pyxis"}))
    assert subprocess.check_output(["bash"], input=text, text=True).strip() == visible


@pytest.mark.parametrize("path", ["/a$(b)", "/a`b`", '/a"b', "/a\\b"])
def test_a_mount_that_pyxis_would_run_as_shell_code_is_refused(tmp_path, path):
    with pytest.raises(ConfigError, match="as shell code"):
        render_script(launch_in(tmp_path, slurm={"container": "pyxis", "mounts": [path]}))


def test_a_container_needs_an_image(tmp_path):
    with pytest.raises(ConfigError, match="needs an `image`"):
        render_script(launch_in(tmp_path, image=None, slurm={"container": "pyxis"}))
