import pytest
import yaml
from jsonschema import Draft7Validator

from launcher.reference import generated_files, key_tables
from launcher.spec.model import Spec, load_spec
from launcher.spec.schema import json_schema
from launcher.spec.starter import write_starter
from tests.support.spec_files import SMALLEST, spec_file
from trainer.config.reading.reader import read_file
from trainer.config.section import Section
from trainer.config.units import Seconds
from trainer.errors import ConfigError


class Queue(Section):
    """A scheduler's section."""

    limit: Seconds | None = None
    """How long a job may run."""
    labels: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)


class Extended(Spec):
    queue: Queue | None = None


@pytest.fixture(scope="module")
def editor():
    schema = json_schema(Spec)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_the_schema_and_the_reference_are_up_to_date():
    stale = [file.name for file, text in generated_files().items() if file.read_text("utf-8") != text]
    assert not stale, "run `python -m launcher.reference`"


@pytest.mark.parametrize(
    "line",
    [
        "  optimizer: AdamW\n  schedule: cosine\n  bitwise: 'no'\n  seed: '10_000'",
        "  optimizer: {lr: 1e-4, betas: [0.9, 0.95]}\n  schedule: {warmup: 0}",
        "env: {A: 1, B: true}\nargs:\nvalidation:",
        "resources: {nodes: 2, memory: 32Gi}\ncheckpoint: {every: 5m, max_age: 60}",
        "resources: {nodes: 2-4}\nlogging: {every: 2M Samples}\nrecovery: {hang_timeout: '1:00:00'}",
    ],
)
def test_editors_accept_what_the_reader_accepts(editor, tmp_path, line):
    stored = load_spec(spec_file(tmp_path, SMALLEST + line)).stored()
    editor.validate(yaml.safe_load(SMALLEST + line))
    editor.validate(stored)


@pytest.mark.parametrize(
    "line", ["  sead: 1", "  seed: -1", "  seed: many", "  optimizer: lion", "logging: {every: 5m}"]
)
def test_editors_flag_mistakes(editor, line):
    assert not editor.is_valid(yaml.safe_load(SMALLEST + line))


def test_editors_accept_the_starter(editor, tmp_path):
    write_starter(tmp_path)
    editor.validate(yaml.safe_load((tmp_path / "spec.yaml").read_text()))


def test_a_new_section_needs_nothing_but_its_field(tmp_path):
    assert "| `limit` | [time](#units) |  | How long a job may run. |" in key_tables(Extended)
    assert "limit" in json_schema(Extended)["definitions"]["Queue"]["properties"]
    path = spec_file(tmp_path)
    assert read_file(Extended, path, ["queue.labels.a.io/b=1.10"]).queue.labels == {"a.io/b": "1.10"}
    with pytest.raises(ConfigError, match="did you mean 'limit'"):
        read_file(Extended, path, ["queue.limt=1h"])
