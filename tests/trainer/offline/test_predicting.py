import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch

from launcher.spec.model import load_spec
from tests.support.commands import launcher
from tests.support.spec_files import write
from trainer.checkpoint.weights import read_weights
from trainer.errors import ConfigError
from trainer.offline.outputs import outputs, task_with_data
from trainer.offline.restoring import restored
from trainer.offline.rows import format_of
from trainer.run.catalog import Catalog
from trainer.standalone.borrowing import process_left_as_it_was
from trainer.standalone.fitting import run_standalone
from trainer.storage import open_storage

TASK = """
import os, torch, trainer

class Numbers:
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, index): return torch.tensor([index, 1.0])

class Task(trainer.Task):
    def __init__(self, samples=23, width=2, dies_at=-1):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
        self.width, self.dies_at = width, dies_at
        self.train_data, self.val_data = Numbers(8), {"a": Numbers(samples), "b": Numbers(3)}

    def loss(self, batch, source):
        return self.model(batch).square().mean()

    def predict(self, batch, source):
        if self.dies_at in batch[:, 0]:
            os._exit(9)
        names = [f"é{index:.0f}" for index in batch[:, 0]]
        out = self.model(batch).repeat(1, self.width // 2)
        return {"name": names, "out": out, "noise": torch.rand(len(batch))}
"""
SPEC = """
name: run
task: predicted.py:Task
train: {duration: 4 steps, batch_size: 4, ema: 0.5, optimizer: {lr: 0.1}}
validation: {max_samples: 2}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("predict"), {"predicted.py": TASK, "spec.yaml": SPEC})
    with process_left_as_it_was():
        run_standalone(load_spec(folder / "spec.yaml").config())
    return folder


def columns_of(folder, data="val_data/b", **methods):
    """Of the first batch, from a task with other methods."""
    catalog = Catalog(open_storage(str(folder / "runs/run")))

    def make_task(config):
        vars(task := task_with_data(config, data)).update(methods)
        return task

    config = load_spec(folder / "spec.yaml").config()
    with (
        process_left_as_it_was(),
        restored(config, catalog, catalog.select("last"), make_task) as (workload, _),
    ):
        return next(iter(list(outputs(workload, 0, 1))))


def test_rows_are_the_scored_models_outputs_in_order_on_any_number_of_workers(folder):
    launcher("predict", "run", "-o", "out/rows.parquet", "--workers=3", "--set=args.samples=50", cwd=folder)
    rows = pq.read_table(folder / "out/rows.parquet").to_pydict()
    indices = [*range(50), *range(3)]
    assert (rows["source"], rows["name"]) == (["a"] * 50 + ["b"] * 3, [f"é{index}" for index in indices])
    weights = read_weights(str(folder / "runs/run"), None, "")
    expected = torch.tensor([[index, 1.0] for index in indices]) @ weights["0.weight"].T + weights["0.bias"]
    torch.testing.assert_close(torch.tensor(rows["out"]), expected)
    assert rows["noise"][50:] == columns_of(folder)["noise"].tolist()


def test_scoring_does_without_the_webhooks_variable(folder):
    write(folder, {"notifying.yaml": 'extends: spec.yaml\nnotify: {webhook: "${env:UNSET_HOOK_URL}"}'})
    assert json.loads(launcher("evaluate", "notifying.yaml", "--json", cwd=folder).stdout)["validation"]


def test_a_worker_that_dies_leaves_the_earlier_file_and_no_other(folder):
    write(folder, {"dying/rows.jsonl": "earlier"})
    arguments = ("-o", "dying/rows.jsonl", "--workers=2", "--set=args.dies_at=13")
    assert (
        "Worker 1 ended with code 9"
        in launcher("predict", "spec.yaml", *arguments, cwd=folder, expect=1).stderr
    )
    assert [path.read_text() for path in (folder / "dying").iterdir()] == ["earlier"]


def test_without_a_predict_of_our_kind_the_columns_are_those_of_evaluate(folder, capsys):
    columns = columns_of(
        folder, predict=lambda x: x, evaluate=lambda b, _: {"loss": b.mean(), "id": b[:, 0].long()}
    )
    assert {name: column.tolist() for name, column in columns.items()} == {"id": [0, 1, 2]}
    assert "does not take (batch, source)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"predict": None}, "gives no value for each sample. Add a method predict"),
        (
            {"predict": lambda batch, _: {"a": batch[:2]}},
            "'a' as one entry for each of the batch's 3 samples",
        ),
        ({"predict": lambda batch, _: {"a": batch.mean()}}, "'a' as one entry for each"),
        ({"data": "test_data"}, "no dataset test_data. Name one with --data: train_data, val_data"),
        ({"data": "model"}, "no dataset model"),
        ({"data": "val_data/c"}, "no set 'c'. It has a, b"),
    ],
)
def test_what_makes_no_rows_is_refused_by_name(folder, changes, words):
    with pytest.raises(ConfigError, match=words):
        columns_of(folder, **changes)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_ragged_nested_and_narrow_values_survive_both_formats(folder, tmp_path, suffix):
    def predict(batch, _):
        ragged = [torch.arange(count) for count in range(3)]
        return {"ragged": ragged, "half": batch.bfloat16()[:, None], "box": [{"x": one[0]} for one in batch]}

    form = format_of(path := tmp_path / f"rows{suffix}")
    with path.open("wb") as file:
        form.write([form.encode(columns_of(folder, predict=predict))], file)
    rows = (
        pq.read_table(path).to_pylist()
        if suffix == ".parquet"
        else map(json.loads, path.read_text().splitlines())
    )
    assert list(rows) == [{"ragged": list(range(n)), "half": [[n, 1]], "box": {"x": n}} for n in range(3)]


def test_json_has_null_for_what_is_not_finite(tmp_path):
    lines = format_of(tmp_path / "rows.jsonl").encode({"a": torch.tensor([[1, torch.nan]]).numpy()})
    assert lines == b'{"a": [1.0, null]}\n'


@pytest.mark.long
def test_ten_times_the_samples_take_no_more_memory(folder):
    def peak(samples):
        settings = [
            f"--set=args.samples={samples}",
            "--set=args.width=1000",
            "--set=validation.batch_size=250",
        ]
        command = [
            sys.executable,
            "-m",
            "launcher",
            "predict",
            "run",
            "-o",
            "big.parquet",
            "--workers=2",
            *settings,
        ]
        program = f"import resource, subprocess; subprocess.run({command!r}, check=True); "
        program += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
        return int(subprocess.check_output([sys.executable, "-c", program], cwd=folder).split()[-1])

    small, large = peak(40_000), peak(400_000)
    print(f"Peak memory: {small} and {large} MiB")
    assert pq.read_metadata(folder / "big.parquet").num_rows == 400_003 and large < small + 100
