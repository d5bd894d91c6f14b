"""The project as a whole: its imports, its examples, and installing it."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

import launcher
from launcher.spec.model import load_spec

ROOT = Path(__file__).parents[1]
NEEDS_AN_EXTRA_OR_RUNS = (
    r"recipes|ray|torchx|docker\.[es]|kubernetes\.[acs]|testing|to_wandb|to_tensorboard|__|warm"
)


def test_no_package_has_more_than_eight_loose_modules():
    sources = [path for top in ("launcher", "components", "trainer") for path in (ROOT / top).rglob("*.py")]
    counts = Counter(path.parent for path in sources if path.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > 8] == []


def test_neither_the_launcher_nor_the_agent_imports_torch():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "launcher").rglob("*.py")
        if not path.name.startswith("__") and "torchx" not in path.name
    ]
    program = f"import sys, components.agent.__main__, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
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


@pytest.mark.parametrize(
    "origin", [pytest.param("wheel", marks=pytest.mark.services), pytest.param("git", marks=pytest.mark.long)]
)
def test_it_installs_into_a_clean_environment_and_trains_there(tmp_path, origin):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    run(*pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")

    # A dependency that is not declared shows even where no command below would import it.
    modules = [
        ".".join(path.relative_to(packages).with_suffix("").parts)
        for top in ("launcher", "components", "trainer")
        for path in (packages / top).rglob("*.py")
    ]
    plain = [name for name in modules if not re.search(NEEDS_AN_EXTRA_OR_RUNS, name)]
    run("venv/bin/python", "-c", f"import {', '.join(plain)}")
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


@pytest.mark.services
def test_the_guide_from_one_run_to_many_works_as_it_is_written(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("RUNS", None)
    outputs = []
    for kind, block in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.DOTALL
    ):
        if kind == "sh":
            done = subprocess.run(
                ["bash", "-ec", block], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            outputs.append(done.stdout)
        else:
            with (tmp_path / block.split()[1]).open("a") as file:
                file.write(f"\n{block}")

    assert "Sweep tune: succeeded on local (6 succeeded)" in outputs[1]
    header, best, *_, worst, _ = outputs[2].splitlines()
    assert header.split()[3:5] == ["width", "lr"] and "width64" in best and "width8-lr0.0003" in worst
    assert (tmp_path / "comparison.html").read_text().count("<polyline") == 3 * 6
    assert [path.name for path in (tmp_path / "runs").iterdir() if path.name[0] != "."] == ["cooled"]
    cooled = launcher.Run(tmp_path / "runs/cooled")
    rates = {row["step"]: set(row["lr"].values()) for row in cooled.history("train")}
    assert (rates[192], rates[200], max(rates)) == ({3e-2}, {3e-3}, 288)
    rows = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert [row["arm"] for row in rows] == [index % 3 for index in range(1024)]
    right = sum(max(row["probabilities"]) == row["probabilities"][row["arm"]] for row in rows)
    assert right / 1024 == cooled.status().best["accuracy"].value > 0.95
    assert load_file(tmp_path / "model.safetensors")["2.weight"].shape == (64, 64)


def test_each_snippet_of_the_porting_guide_trains_and_resumes_to_the_same_bits(tmp_path):
    from trainer import fit
    from trainer.checkpoint.compare import compare

    text = (ROOT / "docs" / "porting.md").read_text().partition("## Beyond one loss")[2]
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    exec("\n".join(blocks), names := {"__name__": "guide"})
    (with_ema,) = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", text, flags=re.DOTALL))
    cases = [(re.search(r"class (\w+)", block)[1], {}) for block in blocks[1:]] + [
        ("Base", with_ema["train"])
    ]

    def interrupted(task):
        def after_step(self, step):
            task.after_step(self, step)
            if step == 14:
                signal.raise_signal(signal.SIGTERM)

        return type(task.__name__, (task,), {"after_step": after_step})

    for name, settings in cases:
        spec = {
            "storage": str(tmp_path / name),
            "train": {"duration": "20 steps", "batch_size": 16, **settings},
        }
        spec |= {"validation": {"every": "4 steps", "at_start": True}}
        calm = fit(names[name], name="calm", **spec)
        assert fit(interrupted(names[name]), name="resumed", **spec).state == "preempted"
        fit(names[name], name="resumed", **spec)
        assert calm.state == "succeeded"
        assert compare(*(f"{spec['storage']}/{run}" for run in ("calm", "resumed")))["differing"] == [], name
    assert len(cases) == 11


@pytest.mark.parametrize(
    ("name", "steps", "score", "least"),
    [
        pytest.param("gan", 700, "recognised", 0.5, marks=pytest.mark.long),
        ("diffusion", 300, "recognised", 0.7),
        ("contrastive", 15, "recall_at_5", 0.1),
    ],
)
def test_an_example_learns_far_beyond_chance(tmp_path, name, steps, score, least):
    overrides = [
        f"storage={tmp_path}",
        f"train.duration={steps} steps",
        "train.threads=1",
        "validation.every=null",
    ]
    overrides += ["train.ema=0.9"] * (name == "diffusion")
    from trainer.standalone.fitting import run_standalone

    spec = load_spec(ROOT / "examples" / f"{name}.yaml", overrides)
    assert run_standalone(spec.config()).progress.validation[score] > least
