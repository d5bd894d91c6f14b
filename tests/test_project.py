"""The project as a whole: its imports, its examples, and installing it."""

import ast
import json
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.spec.model import load_spec

ROOT = Path(__file__).parents[1]


def imported_packages(package):
    nodes = [
        node for path in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def test_imports_run_one_way():
    assert imported_packages("trainer").isdisjoint({"components", "launcher"})
    assert "launcher" not in imported_packages("components")


def test_neither_the_launcher_nor_the_agent_imports_torch():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "launcher").rglob("*.py")
        if not path.name.startswith("__") and "torchx" not in path.name
    ]
    program = f"import sys, components.agent, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert len(modules) > 20
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_is_valid(path):
    assert load_spec(path).name


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda p: p.name
)
def test_every_link_in_the_docs_leads_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_pins_name_no_place():
    assert all(
        re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in (ROOT / "constraints.txt").read_text().split()
    )


@pytest.mark.services
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_trains_outside_the_checkout(tmp_path, origin):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--quiet", "--no-deps", source)
    # The dependencies are borrowed. A path file's folder is not searched for the editable install's own.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    assert run("venv/bin/python", "-c", "import trainer; print(trainer.__file__)").startswith(str(packages))
    run("venv/bin/launcher", "init", "project")
    run("venv/bin/launcher", "submit", "project/spec.yaml")
    assert (
        json.loads(run("venv/bin/launcher", "status", "project/spec.yaml", "--json"))["validation"][
            "accuracy"
        ]
        > 0.95
    )


def test_the_code_in_the_task_guide_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "task.md").read_text(), flags=re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "guide"})
    assert (tmp_path / "runs" / "parity" / "summary.json").exists()
