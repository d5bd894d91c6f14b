import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from components.preparation import prepare, scratch
from components.preparation.node import restore_files
from launcher.freezing.freezer import freeze
from launcher.spec.model import load_spec
from tests.support.runs import LAUNCHER
from tests.support.scripts import as_script
from trainer.errors import ConfigError
from trainer.run import admission, code

TASK = """
from pathlib import Path
import probe, sibling

class Reader(probe.Probe):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.note("built", sibling.WORD, Path("data/x").exists(), (Path(__file__).parent / "data/x").exists())
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The temporary folder of all that the test starts. Undoes what `prepare` does to this process."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(os, "environ", os.environ | {"TMPDIR": str(folder)})
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


def submitted(run, **changes):
    """A submission whose nodes have not been started."""
    spec, workdir = load_spec(run.path), run.path.parent
    frozen = freeze(spec, workdir, nodes_see_workdir=False)
    code.store(run.folder.storage, frozen.archive)
    record = admission.next_record(None, spec, "elsewhere", workdir)
    return run.folder.add_submission(record.replace(code=frozen.code, **changes))


@pytest.mark.services
def test_edits_reach_only_the_next_submit_and_the_run_outlives_its_folder(make_run, temporary):
    run = make_run(held=True, steps=40, task="task.py:Reader")
    home = run.path.parent
    (home / "data").mkdir()
    for name, text in {
        "task.py": TASK,
        "sibling.py": "WORD = 1",
        ".gitignore": "data/",
        "data/x": "",
    }.items():
        (home / name).write_text(text)
    run.start()
    run.wait_for_step(1)
    (home / "sibling.py").write_text("WORD = 2")
    (home / "task.py").write_text("raise SystemExit")
    run.kill_node("node0")
    run.wait_for(lambda: len((run.notes / "built").read_text().splitlines()) == 2, "the replacement")
    run.finish()

    (home / "task.py").write_text(TASK)
    assert "code has changed since submission 1" in run.submit("--set", "train.duration=41 steps").stdout

    shutil.rmtree(home)
    evaluated = subprocess.check_output(
        [LAUNCHER, "evaluate", run.folder.url, "--json"], env=run.environment()
    )
    assert json.loads(evaluated)["validation"] == run.status().validation
    built = (run.notes / "built").read_text().splitlines()
    assert built == ["1 True True", "1 True True", "2 True True", "2 False False"]
    assert not list(temporary.glob("launcher-node-*"))


def test_setup_installs_for_the_workers_and_not_for_the_user(make_run):
    install = ["pip install --no-index extra_words-1-py3-none-any.whl", "echo once per node"]
    run = make_run(steps=3, resources={"workers": 2}, setup=install)
    with zipfile.ZipFile(run.path.with_name("extra_words-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("extra_words.py", "import sys; print('imported the extra in', sys.prefix)")
        wheel.writestr(
            "extra_words-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra-words\nVersion: 1"
        )
        wheel.writestr("extra_words-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra_words-1.dist-info/RECORD", "")
    with run.path.with_name("probe.py").open("a") as task:
        task.write("import extra_words\n")
    output = run.submit().stdout
    assert (output.count("[node0] once per node"), output.count("imported the extra")) == (1, 2)
    assert f"imported the extra in {sys.prefix}\n" not in output
    importlib.invalidate_caches()
    assert importlib.util.find_spec("extra_words") is None


def test_a_failing_setup_is_the_runs_error_and_shows_no_secret(make_run):
    run = make_run(
        setup=['echo "refused $HF_TOKEN"; exit 4', "touch later"], env={"HF_TOKEN": "hunter2hunter2"}
    )
    run.submit(expect=1)
    assert "failed with exit code 4.\nrefused ***" in run.status().error.message
    assert not run.path.with_name("later").exists()
    assert not any(b"hunter2" in run.folder.storage.read(entry.key) for entry in run.folder.storage.list())
    digest = run.folder.latest_submission().record.code.digest
    assert b"hunter2" not in code.fetch(run.folder.storage, digest)


def test_cancel_does_not_wait_for_setup(make_run):
    run = make_run(setup="touch begun; sleep 3600")
    run.start()
    run.wait_for(run.path.with_name("begun").exists, "setup")
    run.launcher("cancel")
    run.process.wait()
    assert run.status().state == "cancelled"
    assert not run.processes()


@pytest.mark.parametrize("has_empty_namesake", [False, True])
def test_a_node_without_the_folder_finds_files_and_weights_in_the_copy(
    make_run, temporary, has_empty_namesake
):
    run = make_run(train={"init_from": "start.safetensors"})
    run.path.with_name("start.safetensors").write_text("weights")
    submission = submitted(run)
    shutil.rmtree(run.path.parent)
    if has_empty_namesake:
        run.path.parent.mkdir()
    with prepare(submission) as ready:
        assert Path(ready.submission.config.train.init_from).read_text() == "weights"
        assert Path("probe.py").is_file()
    assert not list(temporary.iterdir())


def test_a_script_may_be_a_link_to_a_file_of_any_name(make_run, temporary):
    run = as_script(make_run(), source="pass")
    link = run.path.with_name("train.py")
    link.symlink_to(link.rename(link.with_name("real")))
    with prepare(submitted(run)) as ready:
        assert ready.submission.config.entry_file.read_text() == "pass"


def test_weights_that_a_node_cannot_see_are_named(make_run, temporary):
    run = make_run(train={"init_from": "../start.safetensors"})
    (run.root / "start.safetensors").touch()
    submission = submitted(run)
    (run.root / "start.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"start\.safetensors, which .* cannot see"), prepare(submission):
        pass


def test_another_version_is_a_warning_until_it_cannot_read_the_settings(make_run, temporary):
    submission, lines = submitted(make_run(image="train:1"), version="99.0"), []
    with prepare(submission, lines.append):
        assert "elastic-launcher 99.0, but the image train:1 has" in lines[0]
    submission.record.spec["train"]["from_the_future"] = 1
    with (
        pytest.raises(ConfigError, match=r"cannot read its settings\. Install 99\.0 there"),
        prepare(type(submission)(submission.run, submission.record)),
    ):
        pass


def test_a_deleted_file_comes_back_alone_and_setup_runs_again_only_for_its_own(
    make_run, temporary, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("multiprocessing.set_executable", lambda _: None)
    run, lines = make_run(setup='echo " and patched" >> b.txt'), []
    for name in ("a.txt", "b.txt"):
        run.path.with_name(name).write_text("frozen")
    submission = submitted(run)
    shutil.rmtree(run.path.parent)  # So that setup runs in the copy.
    with prepare(submission, lines.append):
        home = Path.cwd()
        untouched = (home / "probe.py").stat().st_ctime_ns
        for name, setups in (("a.txt", 1), ("b.txt", 2)):
            assert (home / "probe.py").stat().st_ctime_ns == untouched
            (home / name).unlink()
            restore_files()
            assert (home / "a.txt").read_text() == "frozen"
            assert (home / "b.txt").read_text() == "frozen and patched\n"
            assert sum(line.startswith("$ ") for line in lines) == setups


def test_only_the_folders_of_killed_nodes_are_swept(temporary):
    killed = "import os; from components.preparation.scratch import *\nwith scratch_folder(): os._exit(0)"
    with scratch.scratch_folder() as living:
        subprocess.run([sys.executable, "-c", killed], env=os.environ, check=True)
        assert len(list(temporary.iterdir())) == 2
        scratch.sweep()
        assert list(temporary.iterdir()) == [living]
