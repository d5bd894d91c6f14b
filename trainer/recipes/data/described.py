"""Images or short frame sequences, with text."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.recipes.data.augment import resize
from trainer.recipes.data.vocabulary import Vocabulary
from trainer.recipes.files.decoding.images import Embedded, Picture, image_size, read_image
from trainer.recipes.files.folders import list_images
from trainer.recipes.files.manifest import Row, read_manifest
from trainer.recipes.files.records import Fields, Records
from trainer.recipes.files.sets import Decoded, locate
from trainer.recipes.files.survey import survey
from trainer.recipes.metrics.text import words

T = TypeVar("T")


class TextSet(BaseModel):
    """One named dataset of the mixture, or one validation set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["caption", "qa", "retrieval", "pretrain"]
    manifest: str | Path
    """Or a pattern of Parquet or tar files."""
    root: str | Path | None = None
    """The folder that the manifest's paths start from. Default: its own."""
    weight: PositiveFloat = 1.0
    batch_size: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class Record:
    frames: tuple[Picture, ...]
    question: str
    """Empty unless the set is of the kind `qa`."""
    texts: tuple[str, ...]
    """Captions, or accepted answers."""


def read_records(spec: TextSet, frames: int, check: bool) -> list[Record]:
    """One record per image and question, however many rows give its texts."""
    root = locate(spec.root) if spec.root else None
    columns = ["image", "question", "answer"] if spec.kind == "qa" else ["image", "caption"]
    clips: dict[tuple[str, ...], tuple[Path, ...]] = {}
    texts: dict[tuple[tuple[Path, ...], str], list[str]] = {}
    for row in read_manifest(locate(spec.manifest), columns):
        if (names := row.cells["image"]) not in clips:
            clips[names] = _frames(row, root, frames)
        question = row.text("question") if spec.kind == "qa" else ""
        texts.setdefault((clips[names], question), []).extend(row.cells[columns[-1]])
    if check:
        survey(sorted({path for clip in clips.values() for path in clip}), image_size)
    return [Record(clip, question, tuple(found)) for (clip, question), found in texts.items()]


def stream_records(spec: TextSet, frames: int, *, one_text: bool) -> Records:
    """An epoch sees each streamed record once, so training draws one of its texts."""

    def read(fields: Fields) -> Record:
        question = fields.texts("question")[0] if spec.kind == "qa" else ""
        texts = fields.texts("answer" if spec.kind == "qa" else "caption")
        chosen = (random.choice(texts),) if one_text else texts
        return Record(_evenly_spaced(fields.images("image"), frames), question, chosen)

    return Records(spec.manifest, read)


def one_text_each(records: Sequence[Record]) -> list[Record]:
    return [Record(record.frames, record.question, (text,)) for record in records for text in record.texts]


class DescribedImages:
    """Whole images squeezed to a square. Crops and flips would make the text untrue."""

    def __init__(self, records: Sequence[Record] | Records, size: int, blind: bool) -> None:
        self._records, self._size, self._blind = records, size, blind
        clips: list[Any] = [] if isinstance(records, Records) else [record.frames for record in records]
        self._clips = Decoded(clips, partial(_read_clip, size=size), 12 * size**2 * sum(map(len, set(clips))))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[Tensor, Record]:
        record = self._records[index]
        frames = self._clips[index] if self._clips else _read_clip(record.frames, self._size)
        return torch.full_like(frames[:1], 0.5) if self._blind else frames, record


def collate(samples: list[tuple[Tensor, Record]], vocabulary: Vocabulary, max_words: int) -> dict[str, Any]:
    clips, records = zip(*samples, strict=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    keys = {
        "image_keys": [tuple(map(_key_of, record.frames)) for record in records],
        "text_keys": [tuple(words(record.texts[0])) for record in records],
    }
    return {
        "frames": pad_sequence(list(clips), batch_first=True),
        "frame_padding": torch.arange(int(lengths.max())) >= lengths[:, None],
        "text": vocabulary.encode([record.texts[0] for record in records], max_words),
        "question": vocabulary.encode([record.question for record in records], max_words),
        "matches": matches(**keys),
        **keys,
        # No word holds a line break, so one string per sample can carry all its texts.
        "references": ["\n".join(" ".join(words(text) or text.split()) for text in r.texts) for r in records],
    }


def matches(image_keys: Sequence[object], text_keys: Sequence[object]) -> Tensor:
    """Which samples share their image or their text."""
    return _equal_pairs(image_keys) | _equal_pairs(text_keys)


def _key_of(frame: Picture) -> str:
    """Records that hold the same bytes show the same image."""
    return hashlib.sha256(frame.data).hexdigest() if isinstance(frame, Embedded) else str(frame)


def _equal_pairs(keys: Sequence[object]) -> Tensor:
    numbers = {key: number for number, key in enumerate(keys)}
    groups = torch.tensor([numbers[key] for key in keys])
    return groups[:, None] == groups


def _frames(row: Row, root: Path | None, most: int) -> tuple[Path, ...]:
    """Evenly spaced frames from a file, a list of files or a folder."""
    paths = [
        frame
        for path in row.paths("image", root)
        for frame in (list_images(path) if path.is_dir() else [path])
    ]
    return _evenly_spaced(paths, most)


def _evenly_spaced(frames: Sequence[T], most: int) -> tuple[T, ...]:
    count = min(most, len(frames))
    return tuple(frames[(2 * slot + 1) * len(frames) // (2 * count)] for slot in range(count))


def _read_clip(paths: tuple[Picture, ...], size: int) -> Tensor:
    return torch.stack([resize(read_image(path), size, size) for path in paths]).clamp(0, 1)
