"""The language-model recipe on shards: no worker builds the whole model, and the result is the same."""

import gc
import os
import re
import resource
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.corpora import write_corpus
from tests.support.groups import fit_on
from tests.support.language_models import write_language_model
from tests.support.runs import assert_same_bits
from trainer.checkpoint.compare import compare
from trainer.config.reading.reader import read_config
from trainer.offline.restoring import export_pretrained
from trainer.recipes.language.task import LanguageModel
from trainer.run.catalog import Catalog

CAP = 1200 * 2**20
"""Beyond what the process has mapped once it has imported its libraries."""
LARGE = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 28, "head_dim": 256}


@pytest.fixture
def arguments(tmp_path):
    text = str(write_corpus(tmp_path / "text", [300], words=3))
    return {"model": write_language_model(tmp_path / "model"), "train": text, "length": 16}


def recipe_run(make_run, arguments, shards, **changes):
    run = make_run(**changes)
    run.spec |= {"task": "language-model", "args": arguments}
    run.change(train={"shards": shards})
    return run


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"activation_checkpointing": True}, marks=pytest.mark.services),
        pytest.param({"lora": 4}, marks=pytest.mark.long),
        pytest.param({"pretrained": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_weights_scores_previews_and_the_export_are_the_unsharded_ones(
    make_run, arguments, tmp_path, options
):
    arguments |= options | {"val": 0.1, "preview_tokens": 4}
    whole, sharded = (recipe_run(make_run, arguments, shards, steps=3) for shards in (1, 2))
    whole.fit_task(LanguageModel, **arguments)
    assert fit_on(2, LanguageModel, sharded.spec) == [0, 0]
    assert compare(whole.folder.url, sharded.folder.url)["differing"] == []

    exports = []
    for run in (whole, sharded):
        catalog, folder = Catalog(run.folder.storage), run.root / "exported"
        export_pretrained(read_config(run.path), catalog, catalog.select("last"), folder, "model")
        (preview,) = Path(run.folder.url).glob("previews/*/samples.txt")
        exports.append({path.name: path.read_bytes() for path in (preview, *folder.glob("*.safetensors"))})
    assert exports[0] == exports[1] and len(exports[0]) == 2
    if "lora" not in options:
        assert_same_bits(
            dict(AutoModelForCausalLM.from_pretrained(folder).state_dict()), sharded.state()["model"]
        )


class Halved(LanguageModel):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model.get_input_embeddings().weight.data /= 2


@pytest.mark.long
def test_a_subclass_keeps_what_its_init_does_to_the_pretrained_weights(make_run, arguments):
    whole, sharded = (recipe_run(make_run, arguments, shards, steps=2) for shards in (1, 2))
    whole.fit_task(Halved, **arguments)
    assert fit_on(2, Halved, sharded.spec) == [0, 0]
    assert_same_bits(sharded.state()["model"], whole.state()["model"])


def cap_memory():
    mapped = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (mapped + CAP,) * 2)


class Metered(LanguageModel):
    def after_step(self, step):
        """Notes the memory of all tensors of numbers, once there are moments."""
        if step == 1:
            with torch._C.DisableTorchFunction():
                tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
                memory = {
                    (held := one.untyped_storage()).data_ptr(): held.nbytes()
                    for one in tensors
                    if one.is_cpu and one.is_floating_point()
                }
            Path(os.environ["NOTES"], str(os.getpid())).write_text(str(sum(memory.values())))


@pytest.mark.long
def test_four_workers_train_under_a_memory_cap_at_which_the_unsharded_run_fails(
    make_run, arguments, monkeypatch
):
    # As the manual advises under a tight cap. glibc reads it when a process starts, so these are spawned.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**20))
    arguments |= {"pretrained": False, "config": LARGE}
    train = {"bitwise": False, "batch_size": 4, "micro_batch_size": 1}
    whole, sharded = (recipe_run(make_run, arguments, shards, steps=8, train=train) for shards in (1, 4))
    for run in (whole, sharded):
        run.change(env={"NOTES": str(run.notes)})
    assert fit_on(1, Metered, whole.spec, cap_memory, "spawn") == [1]
    (failure,) = whole.folder.latest_submission().failures()
    assert all(
        words in failure.message for words in ("allocate memory", "train.shards", "train.micro_batch_size")
    )

    assert fit_on(4, Metered, sharded.spec, cap_memory, "spawn") == [0] * 4
    saved = sharded.state()
    state = 4 * sum(one["exp_avg"].nbytes for one in saved["optimizer"].values())
    held = [int(path.read_text()) for path in sharded.notes.iterdir()]
    estimate = float(re.search(r"about ([\d.]+) MiB", sharded.events("memory")[0]["message"])[1]) * 2**20
    print(f"The state has {state / 2**20:.0f} MiB, and workers hold {[round(one / 2**20) for one in held]}")
    assert saved["step"] == 8 and state > CAP
    assert [*held, estimate] == pytest.approx([state / 4] * 5, rel=0.15)


@pytest.mark.long
@pytest.mark.parametrize(
    ("lora", "words"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["norm"]}, "made from pretrained weights")],
)
def test_an_adapter_that_starts_from_the_whole_weights_is_refused(make_run, arguments, lora, words):
    run = recipe_run(make_run, arguments | {"lora": lora}, 2, steps=2)
    assert fit_on(2, LanguageModel, run.spec) == [1, 1]
    assert words in run.status().error.message
