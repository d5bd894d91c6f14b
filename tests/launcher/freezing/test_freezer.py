import io
import os
import random
import subprocess
import tarfile

import pytest

from launcher.freezing.freezer import freeze
from launcher.spec.model import load_spec
from tests.support.spec_files import SMALLEST, spec_file, write
from trainer.errors import ConfigError

TASK = "from trainer import Task\nclass Demo(Task): ...\n"


def frozen(folder, *overrides, nodes_see_workdir=False):
    folder.mkdir(exist_ok=True)
    return freeze(load_spec(spec_file(folder), overrides), folder, nodes_see_workdir=nodes_see_workdir)


def names(result):
    with tarfile.open(fileobj=io.BytesIO(result.archive)) as archive:
        return set(archive.getnames())


def test_the_hash_depends_on_the_code_alone(tmp_path):
    files = {"task.py": TASK, "pkg/é x.py": "", "pkg/a.json": "{}"}
    one, other = write(tmp_path / "one", files), write(tmp_path / "other", dict(reversed(files.items())))
    os.utime(other / "task.py", (0, 0))
    (other / "task.py").chmod(0o600)
    assert names(frozen(one)) == set(files)
    assert frozen(one).archive == frozen(other, "train.duration=99 steps").archive
    assert frozen(write(other, {"pkg/a.json": "[]"})).code.digest != frozen(one).code.digest


def test_secrets_environments_caches_and_output_are_never_frozen(tmp_path):
    secret_spec = f"{SMALLEST}env: {{HF_TOKEN: hf_abcdefghij}}\n"
    barred = dict.fromkeys(
        [
            *(".env", ".env.local", "sub/prod.env", ".git/config", ".aws/credentials", ".netrc", "id_rsa"),
            *("py/pyvenv.cfg", "py/lib/x.py", "conda/conda-meta/history", "conda/lib/x.py"),
            *("__pycache__/a.pyc", ".mypy_cache/x", "runs/other/x", "wandb/run-1/x", "secrets.yaml"),
            *("old/run/submissions/000001/submission.json", "old/run/checkpoints/x"),
        ],
        "",
    ) | {
        "account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}',
        "other.yml": secret_spec,
        "windows.txt": secret_spec.encode("utf-16"),
    }
    kept = {"env/grid.py": "", "secrets/__init__.py": "", "model.yaml": "name: a\ntask: detect\ndepth: 3\n"}
    write(tmp_path, barred | kept)
    (tmp_path / "innocent").symlink_to(".env")
    assert names(frozen(tmp_path, "code.ignore=['!*']")) == set(kept)


@pytest.mark.parametrize("seed", range(25))
def test_ignore_files_mean_what_they_mean_to_git(tmp_path, seed):
    patterns = [
        "*",
        "*/",
        "a",
        "a/",
        "/a",
        "a/*",
        "a/**",
        "**/b",
        "a/**/x.py",
        "*.py",
        "/x.py",
        "b/a",
        "?.txt",
    ]
    patterns += ["[ab]", "a/**/", "b/  ", "# a", "*/x.py"]
    choose, folders = random.Random(seed), ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]
    write(tmp_path, {f"top/{folder}{name}": "" for folder in folders for name in ("x.py", "y.txt")})
    for folder in ["top/", *(f"top/{folder}" for folder in choose.sample(folders, 2))]:
        lines = [choose.choice(["", "!"]) + pattern for pattern in choose.sample(patterns, 4)]
        write(tmp_path, {f"{folder}.gitignore": "\r\n".join(lines)})
    write(tmp_path, {".gitignore": choose.choice(["*.txt", "top/b/", "/x.py"])})
    git = ["git", "-c", f"core.excludesFile={os.devnull}", "-C"]
    subprocess.run([*git, tmp_path, "init", "-q"], check=True)
    listed = subprocess.check_output(
        [*git, tmp_path / "top", "ls-files", "-o", "--exclude-standard"], text=True
    )
    assert names(frozen(tmp_path / "top")) == set(listed.split())


def test_a_folder_that_its_repository_ignores_is_still_frozen(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "try/a.py": "", "try/b.py": ""})
    assert names(frozen(tmp_path / "try")) == {"a.py", "b.py"}


def test_the_spec_outranks_gitignore_and_the_task_is_always_frozen(tmp_path):
    write(tmp_path, {".gitignore": "\ufeff*.py\n!\n", "task.py": TASK, "a.py": "", "b.py": "", "c.txt": ""})
    result = frozen(tmp_path, "task=task.py:Demo", "code.ignore=['!a.py', c.txt]")
    assert names(result) == {".gitignore", "task.py", "a.py"}


def test_a_task_elsewhere_brings_its_neighbours(tmp_path):
    write(tmp_path, {"src/task.py": TASK, "src/net.py": "", "specs/a.json": "", "data/x": ""})
    result = frozen(tmp_path / "specs", "task=../src/task.py:Demo")
    assert names(result) == {"src/task.py", "src/net.py", "specs/a.json"}


def test_links_are_followed_but_not_in_circles(tmp_path):
    home = write(tmp_path, {"common/a.py": "", "home/b.py": ""}) / "home"
    for name, target in {"common": "../common", "up": "..", "loop": "loop", "broken": "nowhere"}.items():
        (home / name).symlink_to(target)
    os.mkfifo(home / "pipe")
    assert names(frozen(home)) == {"common/a.py", "b.py"}


def test_too_much_is_refused_by_name_unless_the_nodes_can_read_it_in_place(tmp_path):
    write(tmp_path, {"a.py": "", "data/big.bin": bytes(2**21), "data/small.bin": ""})
    with pytest.raises(ConfigError, match=r"(?s)2\.0 MiB  data/big\.bin.*\.gitignore.*code\.max_size"):
        frozen(tmp_path, "code.max_size=1Mi")
    result = frozen(tmp_path, "code.max_size=1Mi", nodes_see_workdir=True)
    assert names(result) == {"a.py"}
    assert "only its source files" in result.note
