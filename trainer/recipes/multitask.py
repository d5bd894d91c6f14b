"""`task: multitask`: captions, answers and retrieval from one model, on a weighted mixture of datasets."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.arguments import as_terms, checked, choose_loss, own_model
from trainer.recipes.data.described import (
    DescribedImages,
    Record,
    TextSet,
    collate,
    matches,
    one_text_each,
    read_records,
    stream_records,
)
from trainer.recipes.data.vocabulary import Vocabulary
from trainer.recipes.files.records import Records, is_streamed
from trainer.recipes.losses import image_text_terms
from trainer.recipes.metrics import cider, exact_match, recall_at_k
from trainer.recipes.models.image_text import ImageTextTransformer
from trainer.recipes.models.weights import fill
from trainer.recipes.pictures import a_few, contact_sheet
from trainer.task import Source, Task

_TERM = "term "


class Multitask(Task):
    """A training sample is an image with one of its texts. A validation sample has all of them."""

    model: Any
    """Anything with the public methods of `ImageTextTransformer`."""

    @checked
    def __init__(
        self,
        train: Annotated[dict[str, TextSet], Field(min_length=1)],
        val: dict[str, TextSet] | None = None,
        image_size: PositiveInt = 224,
        frames: PositiveInt = 1,
        max_words: PositiveInt = 32,
        vocabulary: Path | None = None,
        vocabulary_size: PositiveInt = 30000,
        check_files: bool = True,
        blind: bool = False,
        patch_size: PositiveInt = 16,
        width: PositiveInt = 512,
        depth: PositiveInt = 12,
        text_depth: PositiveInt = 6,
        heads: PositiveInt = 8,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        backbone_weights: Path | None = None,
        model: str | None = None,
        model_args: dict[str, Any] | None = None,
        loss: str = "sum",
        loss_args: dict[str, Any] | None = None,
        negatives: Literal["micro-batch", "batch"] = "micro-batch",
    ) -> None:
        val = val or {}
        self.criterion = choose_loss(loss, loss_args, {"sum": image_text_terms})
        self.max_words = max_words
        self.train_kinds = {name: spec.kind for name, spec in train.items()}
        self.val_kinds = {name: spec.kind for name, spec in val.items()}

        def read(spec: TextSet, *, one_text: bool) -> list[Record] | Records:
            if is_streamed(spec.manifest):
                return stream_records(spec, frames, one_text=one_text)
            listed = read_records(spec, frames, check_files)
            return one_text_each(listed) if one_text else listed

        if not vocabulary and any(is_streamed(spec.manifest) for spec in train.values()):
            raise ConfigError("Streamed texts are not read before training, so they need args.vocabulary.")
        records = {name: read(spec, one_text=True) for name, spec in train.items()}
        texts = (text for rows in records.values() for row in rows for text in (row.question, *row.texts))
        self.vocabulary = (
            Vocabulary.from_file(vocabulary) if vocabulary else Vocabulary.from_texts(texts, vocabulary_size)
        )

        def source(spec: TextSet, rows: list[Record] | Records) -> Source:
            batcher = partial(collate, vocabulary=self.vocabulary, max_words=max_words)
            dataset = DescribedImages(rows, image_size, blind)
            joint = negatives == "batch" and spec.kind in ("retrieval", "pretrain")
            return Source(dataset, spec.weight, batcher, spec.batch_size, spec.micro_batch_size, joint=joint)

        self.train_data = {name: source(spec, records[name]) for name, spec in train.items()}
        self.val_data = {name: source(spec, read(spec, one_text=False)) for name, spec in val.items()} or None

        words = len(self.vocabulary)
        if model:
            shape = {"image_size": image_size, "frames": frames, "max_words": max_words}
            self.model = own_model(model, model_args, vocabulary_size=words, **shape)
        else:
            sizes = (width, depth, text_depth, heads)
            self.model = ImageTextTransformer(
                words, image_size, patch_size, frames, max_words, *sizes, dropout
            )
        if backbone_weights:
            fill(
                dict(self.model.backbone.named_parameters("backbone")),
                backbone_weights,
                "args.backbone_weights",
            )

    def loss(self, batch: Any, source: str) -> dict[str, Tensor]:
        return self._terms(batch, self.train_kinds[source])

    def encode(self, batch: Any, source: str) -> dict[str, Any]:
        encoded = {name: batch[name] for name in ("image_keys", "text_keys")}
        encoded |= {"images": self.model.embed_images(batch), "texts": self.model.embed_texts(batch["text"])}
        if self.train_kinds[source] == "pretrain":
            # A micro-batch's mean for each of its samples, so that the whole batch's mean weighs it rightly.
            terms = self._terms(batch, "caption").items()
            encoded |= {f"{_TERM}{name}": mean.expand(len(batch["text"])) for name, mean in terms}
        return encoded

    def joint_loss(self, encoded: dict[str, Any], source: str) -> dict[str, Tensor]:
        outputs = {"similarity": self.model.similarity(encoded["images"], encoded["texts"])}
        pairs = {"matches": matches(encoded["image_keys"], encoded["text_keys"]).to(self.device)}
        terms = as_terms(self.criterion(outputs, pairs, "retrieval"))
        written = {
            name.removeprefix(_TERM): encoded[name].mean() for name in encoded if name.startswith(_TERM)
        }
        return terms | {name: mean + terms.get(name, 0) for name, mean in written.items()}

    def evaluate(self, batch: Any, source: str) -> dict[str, Any]:
        kind = self.val_kinds[source]
        scores: dict[str, Any] = self._terms(batch, kind)
        if kind == "pretrain":
            return scores
        scores["references"] = batch["references"]
        if kind == "retrieval":
            scores["image_embedding"], scores["text_embeddings"] = self._embed(batch)
        else:
            scores["prediction"] = self.vocabulary.decode(self.model.generate(batch, kind))
        return scores

    def summarize(self, columns: dict[str, Any], source: str) -> dict[str, Any]:
        kind = self.val_kinds[source]
        references = [entry.split("\n") for entry in columns.pop("references", [])]
        scores = {}
        if kind == "caption":
            scores = {"cider": cider(columns.pop("prediction"), references)}
        elif kind == "qa":
            scores = {"exact_match": exact_match(columns.pop("prediction"), references)}
        elif kind == "retrieval":
            scores = _recalls(columns.pop("image_embedding"), columns.pop("text_embeddings"), references)
        return {**super().summarize(columns, source), **scores}

    def preview(self, batch: Any, source: str) -> dict[str, bytes | str]:
        kind = self.val_kinds[source]
        truths = [entry.split("\n")[0] for entry in batch["references"]]
        if kind == "retrieval":
            similarity = self.model.embed_images(batch) @ self.model.embed_texts(batch["text"]).T
            predictions = [truths[nearest] for nearest in similarity.argmax(1).tolist()]
        else:
            predictions = self.vocabulary.decode(self.model.generate(batch, kind))
        notes = [
            (f"question: {question}\n" if question else "") + f"prediction: {prediction}\ntruth: {truth}\n"
            for question, prediction, truth in zip(
                self.vocabulary.decode(batch["question"]), predictions, truths, strict=True
            )
        ]
        shown = a_few(len(notes))
        clips = [list(batch["frames"][row][~batch["frame_padding"][row]]) for row in shown]
        return {
            "samples.png": contact_sheet(clips, notes=[notes[row] for row in shown]),
            "samples.txt": "\n".join(notes),
            "vocabulary.txt": self.vocabulary.as_text(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary.as_text()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["vocabulary"] != self.vocabulary.as_text():
            raise ConfigError(
                "The training texts have changed, and the checkpoint's word numbers no longer fit them. "
                "Set args.vocabulary to the vocabulary.txt beside this run's validation pictures."
            )

    def _terms(self, batch: Any, kind: str) -> dict[str, Tensor]:
        return as_terms(self.criterion(self.model(batch, kind), batch, kind))

    def _embed(self, batch: Any) -> tuple[Tensor, list[Tensor]]:
        """Each image's vector, and the vectors of all its captions."""
        captions = [entry.split("\n") for entry in batch["references"]]
        tokens = self.vocabulary.encode([text for texts in captions for text in texts], self.max_words)
        vectors = self.model.embed_texts(tokens.to(self.device))
        return self.model.embed_images(batch), list(vectors.split([len(texts) for texts in captions]))


def _recalls(images: Tensor, texts: Tensor | list[Tensor], captions: list[list[str]]) -> dict[str, float]:
    """Each distinct caption is one query, to which every image that has it is relevant."""
    flat = [caption for entry in captions for caption in entry]
    vectors = dict(zip(flat, torch.cat(list(texts)), strict=True))
    rows = {caption: row for row, caption in enumerate(vectors)}
    similarity = torch.stack(list(vectors.values())).float() @ images.float().T
    relevant = torch.zeros_like(similarity, dtype=torch.bool)
    for column, entry in enumerate(captions):
        relevant[[rows[caption] for caption in entry], column] = True
    scores = {f"recall_at_{k}": recall_at_k(similarity, k, relevant) for k in (1, 5, 10)}
    return {
        **scores,
        **{f"text_recall_at_{k}": recall_at_k(similarity.T, k, relevant.T) for k in (1, 5, 10)},
        "mean_recall": sum(scores.values()) / len(scores),
    }
