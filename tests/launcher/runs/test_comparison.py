import json
import re

import pytest

from launcher.runs.finding import find_submission
from tests.support.commands import invoke
from tests.support.written_runs import ended, new_submission, train_row, validation_row, write_rows
from trainer.errors import ConfigError
from trainer.run.records import Parent

TRACKED = {"best": [{"metric": "dice", "mode": "max"}]}
MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lr, note, best, last in (
        ("a", 0.1, "x", 0.7, 0.7),
        ("b", 0.2, MARKUP, 0.9, 0.5),
        ("c", 0.3, "x", 0, None),
    ):
        train = {"duration": "100 steps", "batch_size": 4, "optimizer": {"lr": lr}}
        run = new_submission(
            tmp_path / "runs", name, train=train, args={"note": note, "same": 1}, validation=TRACKED
        )
        ended(run, {"dice": last, "loss": lr}, best and {"dice": best}, "succeeded" if best else "failed")
        write_rows(run, "history/00000001", [train_row(1, loss=lr), validation_row(1, {"dice": last})])
    return tmp_path / "runs"


def order(*arguments):
    return "".join(run["name"] for run in json.loads(invoke("compare", "--json", *arguments).stdout))


def test_it_shows_what_differs_with_the_best_run_first(runs):
    first, *_ = json.loads(invoke("compare", "c", runs / "a", "runs/b", "a", "--json").stdout)
    assert (first["name"], first["state"], first["validation"]["dice"]) == ("b", "succeeded", 0.5)
    assert first["settings"] == {"args.note": MARKUP, "train.optimizer.lr": 0.2}
    assert [re.split(r"  +", line) for line in invoke("compare", "a", "c").stdout.splitlines()] == [
        ["NAME", "STATE", "STEP", "lr", "best dice", "last dice", "last loss"],
        ["a", "succeeded", "100/100", "0.1", "0.7", "0.7", "0.1"],
        ["c", "failed", "100/100", "0.3", "nan", "0.3"],
    ]
    assert [order("runs", *by) for by in ([], ["--by=loss"], ["--by=loss:max"])] == ["bac", "abc", "cba"]
    with pytest.raises(ConfigError, match="did you mean 'dice'"):
        order("runs", "--by=dize")


def test_list_shows_the_settings_that_differ_within_a_task(runs):
    ended(new_submission(runs, "other", task="tasks:Other"), {})
    *_, a, _, _, other = invoke("list").stdout.splitlines()
    assert a.endswith("note=x lr=0.1") and "=" not in other


def test_the_page_lays_the_curves_over_each_other_and_keeps_text_as_text(runs, tmp_path):
    invoke("compare", "runs", "-o", "pages/")
    page = (tmp_path / "pages/comparison.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    scores, losses = (
        re.findall(r'curve (colour\d)">\s*<title>(\w)', chart) for chart in page.split("<figure")[1:]
    )
    assert losses == [("colour0", "b"), ("colour1", "a"), ("colour2", "c")] and scores == losses[:2]


def test_a_submit_that_finds_other_settings_says_how_to_fork_or_start_afresh(runs, tmp_path):
    spec = "name: a\ntask: tasks:Task\nargs: {note: x, same: 1}\nresources: {workers: 2}\n"
    spec += "train: {duration: 100 steps, batch_size: 4, optimizer: {lr: 0.1}}\n"
    spec += f"validation: {json.dumps(TRACKED)}"
    (tmp_path / "spec.yaml").write_text(spec)
    assert "has finished. A longer" in invoke("submit", "spec.yaml").stdout
    said = invoke("submit", "spec.yaml", "--set", "args.same=2").stdout
    assert "args.same was 1 and is now 2" in said and "launcher fork" in said and "launcher delete" in said


def test_a_fork_is_not_credited_with_its_parents_best(runs):
    record = (submission := find_submission("b")).record.replace(parent=Parent(url="elsewhere", step=50))
    submission.storage.write("submission.json", record.encode())
    assert order("runs") == "abc" and "0.9 (parent's)" in invoke("compare", "runs").stdout
