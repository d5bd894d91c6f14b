"""Streams under the real trainer, from local files."""

import statistics
from collections import Counter

import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import ChainDataset

from tests.support.corpora import as_lines, documents, write_corpus
from tests.support.groups import as_own_node, fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.streamed import Lengths, NextWord, sample_of
from trainer import Shards, Source, Task, Tokens
from trainer.errors import ConfigError


def samples_by_step(run):
    steps = {}
    for step, source, *numbers in map(str.split, run.noted("samples")):
        steps.setdefault((int(step), source), []).extend(map(int, numbers))
    return steps


def test_a_mixture_with_validation_gives_the_same_bits_at_any_size_and_through_a_resume(
    streaming_run, tmp_path
):
    counts = {"parquet": [60, 0, 43], "jsonl.gz": [7, 30], "tar": [20, 9]}
    *files, val = (str(write_corpus(tmp_path / kind, some, kind)) for kind, some in counts.items())
    args = {"files": dict(zip("ab", files, strict=True)), "val": val}
    calm, other = streaming_run(steps=40), streaming_run(steps=13)
    scores = calm.fit_task(Lengths, notes=str(calm.notes), **args).progress.validation
    assert scores["distinct"] == scores["seen"] == 29
    for source, length in (("a", 103), ("b", 37)):
        seen = [n for (_, name), some in samples_by_step(calm).items() if name == source for n in some]
        first, second = seen[:length], seen[length : 2 * length]
        assert sorted(first) == list(range(length)) != first and second != first[: len(second)]

    assert fit_on(3, Lengths, other.spec | {"args": args}, as_own_node) == [0] * 3
    other.change(train={"duration": "40 steps", "loader_workers": 1})
    other.fit_task(Lengths, **args)
    assert_same_bits(other.state(), calm.state())


class Fixed(Lengths):
    def __init__(self, files, notes):
        super().__init__(files, notes=notes)
        self.model = torch.nn.Linear(1, 1)
        torch.nn.init.ones_(self.model.weight), torch.nn.init.zeros_(self.model.bias)


def test_it_trains_as_a_plain_loop_does_on_the_same_records(streaming_run, tmp_path):
    run = streaming_run(steps=12)
    run.spec["train"] |= {
        "optimizer": {"name": "sgd", "lr": 0.1},
        "clip_grad_norm": None,
        "schedule": "constant",
    }
    files = str(write_corpus(tmp_path / "data", [40, 33]))
    run.fit_task(Fixed, files=files, notes=str(run.notes))

    model, rows = Fixed(files, None).model, documents(73)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for numbers in samples_by_step(run).values():
        lengths = torch.stack([sample_of(rows[number])[1] for number in numbers])
        optimizer.zero_grad()
        functional.mse_loss(
            model(torch.tensor(numbers)[:, None].float().sin())[:, 0], lengths / 100
        ).backward()
        optimizer.step()
    torch.testing.assert_close(run.state()["model"], dict(model.state_dict()))


def test_a_resume_names_the_files_that_changed_and_goes_on_when_allowed(streaming_run, tmp_path):
    run, folder = streaming_run(steps=3), write_corpus(tmp_path / "data", [30, 30])
    run.fit_task(Lengths, files=str(folder))
    (folder / "0001.jsonl").write_bytes(as_lines(documents(30, first=100)))
    run.change(train={"duration": "9 steps"})
    with pytest.raises(ConfigError, match=r"0001\.jsonl was rewritten.*allow_new_data"):
        run.fit_task(Lengths, files=str(folder))
    run.change(train={"allow_new_data": True})
    run.fit_task(Lengths, files=str(folder), notes=str(run.notes))
    seen = Counter(number for some in samples_by_step(run).values() for number in some)
    assert seen == Counter([*range(30), *range(100, 130)])


def test_lengths_may_be_in_tokens_where_samples_have_a_fixed_number(streaming_run, tmp_path):
    files, settings = str(write_corpus(tmp_path / "data", [100])), {"duration": "1k tokens"}
    run = streaming_run(train=settings, logging={"every": "320 tokens"})
    assert run.fit_task(NextWord, files=files, length=16).progress.step == 7
    assert {2, 4, 6} <= {row["step"] for row in run.history()} <= {1, 2, 4, 6, 7}
    with pytest.raises(ConfigError, match=r"train\.duration is in tokens, but .* no fixed number"):
        streaming_run(train=settings).fit_task(Lengths, files=files)


def test_the_refusal_of_an_iterable_dataset_points_to_streams(streaming_run):
    class Endless(Lengths):
        def __init__(self):
            self.model, self.train_data = torch.nn.Linear(1, 1), ChainDataset([])

    with pytest.raises(ConfigError, match=r"use trainer\.Shards or trainer\.Tokens"):
        streaming_run().fit_task(Endless)


class Digits(Task):
    def __init__(self, folder, shuffle):
        def pair(record):
            return torch.tensor(record["pixels"]) / 16, record["label"]

        self.model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
        stream = Shards(f"{folder}/train.jsonl", pair, full_shuffle=shuffle == "full")
        self.train_data = Source(stream, shuffle=shuffle != "none")
        self.val_data = Shards(f"{folder}/val.jsonl", pair)

    def loss(self, batch, source):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def evaluate(self, batch, source):
        return {"accuracy": (self.model(batch[0]).argmax(1) == batch[1]).float()}


@pytest.mark.long
def test_data_sorted_by_class_is_learnt_nearly_as_well_as_with_a_full_shuffle(streaming_run, tmp_path):
    pixels, labels = load_digits(return_X_y=True)
    rows = [
        {"pixels": one, "label": label} for one, label in zip(pixels.tolist(), labels.tolist(), strict=True)
    ]
    (tmp_path / "val.jsonl").write_bytes(as_lines(rows[::4]))
    del rows[::4]
    (tmp_path / "train.jsonl").write_bytes(as_lines(sorted(rows, key=lambda row: row["label"])))

    def accuracy(shuffle, seed):
        run = streaming_run(
            train={"duration": "2 epochs", "batch_size": 32, "micro_batch_size": 32, "seed": seed}
        )
        return run.fit_task(Digits, folder=str(tmp_path), shuffle=shuffle).progress.validation["accuracy"]

    scores = {
        shuffle: [accuracy(shuffle, seed) for seed in range(10)] for shuffle in ("lanes", "full", "none")
    }
    print({name: (statistics.mean(some), statistics.stdev(some)) for name, some in scores.items()})
    lanes, full, none = map(statistics.mean, scores.values())
    # Over 100 seeds the gap is 0.017, and a mean of ten scatters by 0.007.
    assert lanes > full - 0.035 and none < full - 0.2


def test_a_resume_notices_an_edit_to_a_tokenizing_function(streaming_run, tmp_path):
    class Edited(NextWord):
        def __init__(self, files, mark):
            super().__init__(files)
            self.train_data = Tokens(
                files, 8, lambda text: [one % 16 for one in text.replace("zz", mark).encode()]
            )

    (path := tmp_path / "a.txt").write_text("buzz " * 50)
    run = streaming_run(steps=2)
    run.fit_task(Edited, files=str(path), mark="aa")
    run.change(train={"duration": "4 steps"})
    with pytest.raises(ConfigError, match="the content of train_data"):
        run.fit_task(Edited, files=str(path), mark="bb")
    assert run.fit_task(Edited, files=str(path), mark="aa").progress.step == 4
