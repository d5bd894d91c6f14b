import copy

import pytest
import torch
from safetensors.torch import save_file

from tests.support.recipe_files import batch_of, scores_of, write_photos, write_rows
from trainer import fit
from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import read_image
from trainer.recipes.models.masked_vit import MaskedViT
from trainer.recipes.multitask import Multitask

SMALL = {
    "image_size": 8,
    "patch_size": 4,
    "width": 16,
    "depth": 1,
    "text_depth": 1,
    "heads": 2,
    "max_words": 6,
}
KINDS = ("caption", "qa", "retrieval", "pretrain")
ROWS = [
    {"image": "0.png", "caption": ["A red cat.", "One cat"], "question": "What is it?", "answer": "cat"},
    {"image": "1.png", "caption": "Two dogs run on grass", "question": "How many?", "answer": 2},
    {"image": ["2.png", "0.png"], "caption": "Birds fly", "question": "Do they fly far?", "answer": "Yes"},
]


@pytest.fixture
def build(tmp_path):
    write_photos(tmp_path)

    def build(rows=ROWS, **options):
        sets = {kind: {"kind": kind, "manifest": write_rows(tmp_path / "rows.jsonl", rows)} for kind in KINDS}
        return Multitask(sets, sets, **{**SMALL, "frames": 2, **options})

    return build


@pytest.mark.parametrize(
    ("kind", "terms", "heads"),
    [
        ("caption", {"caption", "keywords"}, {"caption", "keyword"}),
        ("qa", {"answer", "keywords"}, {"answer", "keyword"}),
        ("retrieval", {"image_to_text", "text_to_image"}, {"image", "text"}),
        (
            "pretrain",
            {"caption", "keywords", "image_to_text", "text_to_image"},
            {"caption", "keyword", "image", "text"},
        ),
    ],
)
def test_each_kind_sums_its_terms_and_trains_only_its_heads(build, kind, terms, heads):
    task = build()
    losses = task.loss(batch_of(task.train_data[kind]), kind)
    total = losses.pop("loss")
    total.backward()
    assert set(losses) == terms
    assert total == sum(losses.values())
    used = {name for name, parameter in task.model.named_parameters() if parameter.grad is not None}
    assert {name.removesuffix("_head.bias") for name in used if name.endswith("_head.bias")} == heads


def test_a_few_samples_are_learnt_by_heart_and_get_full_marks(build):
    task = build()
    optimizer = torch.optim.Adam(task.model.parameters(), 0.01)
    batches = {kind: batch_of(task.train_data[kind]) for kind in ("pretrain", "qa")}
    for _ in range(60):
        optimizer.zero_grad()
        sum(task.loss(batch, kind)["loss"] for kind, batch in batches.items()).backward()
        optimizer.step()
    assert scores_of(task, "qa")["exact_match"] == 1
    assert scores_of(task, "caption")["cider"] > 4
    retrieval = scores_of(task, "retrieval")
    assert retrieval["recall_at_1"] == retrieval["text_recall_at_1"] == 1
    text = task.preview(batch_of(task.val_data["qa"]), "qa")["samples.txt"]
    assert "question: how many\nprediction: 2\ntruth: 2" in text


@pytest.mark.parametrize("kind", ["caption", "qa"])
def test_padding_of_frames_and_words_changes_no_samples_loss(build, kind):
    task = build()
    source = task.train_data[kind]
    alone = [task.loss(source.collate([source.dataset[i]]), kind)["loss"] for i in range(len(source.dataset))]
    torch.testing.assert_close(task.loss(batch_of(source), kind)["loss"], torch.stack(alone).mean())


def test_rows_of_one_image_are_scored_together_and_are_not_each_others_negatives(build):
    task = build([*ROWS, {**ROWS[1], "caption": "one CAT"}])
    references = batch_of(task.val_data["caption"])["references"]
    assert references == ["a red cat\none cat", "two dogs run on grass\none cat", "birds fly"]
    assert batch_of(task.train_data["retrieval"])["matches"][1].tolist() == [True, True, False, True, False]


def test_a_folder_gives_evenly_spaced_frames(build, tmp_path):
    write_photos(tmp_path / "clip", [(8, 8)] * 12)
    frames = batch_of(build([{**ROWS[0], "image": "clip"}], frames=3).val_data["qa"])["frames"][0]
    assert torch.equal(frames, torch.stack([read_image(tmp_path / "clip" / f"{n}.png") for n in (2, 6, 10)]))


def test_a_blind_model_is_given_the_same_picture_for_every_sample(build):
    assert batch_of(build(blind=True).train_data["caption"])["frames"].unique().tolist() == [0.5]


def test_changed_texts_cannot_silently_renumber_a_checkpoints_words(build, tmp_path):
    first = build()
    with pytest.raises(ConfigError, match=r"args\.vocabulary"):
        build(ROWS[1:]).load_state_dict(first.state_dict())
    saved = tmp_path / "vocabulary.txt"
    saved.write_text(first.preview(batch_of(first.val_data["qa"]), "qa")["vocabulary.txt"])
    assert build(ROWS[1:], vocabulary=saved).state_dict() == first.state_dict()


def test_the_backbone_can_start_from_an_exported_autoencoder(build, tmp_path):
    autoencoder, images = MaskedViT(8, 4, 3, 16, 1, 2, 8, 1, 2), torch.rand(2, 3, 8, 8)
    save_file(autoencoder.state_dict(), tmp_path / "mae.safetensors")
    task = build(backbone_weights=tmp_path / "mae.safetensors")
    assert torch.equal(task.model.backbone(images), autoencoder.backbone(images))


@pytest.mark.parametrize("kind", ["retrieval", "pretrain"])
def test_negatives_from_the_whole_batch_give_one_plain_step_on_that_batch(build, tmp_path, kind):
    task = build([*ROWS, {**ROWS[1], "caption": "one CAT"}], negatives="batch")
    task.train_data, task.val_data = {kind: task.train_data[kind]}, None
    plain = copy.deepcopy(task)
    terms = plain.loss(batch_of(plain.train_data[kind]), kind)
    terms["loss"].backward()
    torch.optim.SGD(plain.model.parameters(), 0.1).step()

    train = {
        "duration": "1 step",
        "batch_size": 5,
        "micro_batch_size": 2,
        "optimizer": {"name": "sgd", "lr": 0.1},
    }
    outcome = fit(task, name="run", storage=str(tmp_path), train=train)
    assert outcome.progress.loss == pytest.approx(terms["loss"].item())
    torch.testing.assert_close(task.model.state_dict(), plain.model.state_dict())
