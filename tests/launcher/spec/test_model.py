import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.spec.model import Spec, load_spec, locate_run
from tests.support.spec_files import SMALLEST, spec_file
from trainer.config import Config
from trainer.config.problems import all_keys
from trainer.config.reading.reader import LAUNCHER_KEYS, read_config
from trainer.errors import ConfigError

FULL = f"""{SMALLEST}\
  optimizer: {{name: SGD, momentum: 0.9, nesterov: yes, groups: [{{match: "a.*", lr: 0}}]}}
  schedule: {{name: cosine, warmup: 0.25 epochs}}
image: train:1
args: &args {{sizes: [1, 2.5, null]}}
resources: {{nodes: 2-4, memory: 32Gi}}
validation: {{every: 2M samples, best: [{{metric: a, mode: max}}], early_stop: {{patience: 2}}}}
checkpoint: {{every: 1h30m, max_age: 500ms}}
"""

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=250)
pieces = st.sampled_from(
    [
        *"[]{},:-?&*!|>'\"#%@~\n\t \0\\/.0",
        *("null", "true", "-1", "1e999", ".nan", "9" * 5000, "1/0", " steps", "s3://", "http://[", "a.py:B"),
        *("<<: ", "*args", '"\\0"', '"\\ud800"', "[[1]]", "{a: {}}", "\x85", "²", "٣"),
    ]
)
junk = st.lists(pieces, max_size=4).map("".join)


def assert_loads_or_is_refused(path, overrides=()):
    try:
        spec = load_spec(path, overrides)
    except ConfigError as error:
        assert all(line.startswith((f"{path}:", "--set", "... and")) for line in str(error).split("\n"))
    else:
        assert Spec.model_validate(json.loads(json.dumps(spec.stored(), allow_nan=False))) == spec


def test_a_stored_spec_comes_back_equal_and_its_config_is_what_the_trainer_reads(tmp_path):
    path = spec_file(tmp_path, FULL)
    spec = load_spec(path)
    assert spec.image == "train:1"
    assert Spec.model_validate(json.loads(json.dumps(spec.stored()))) == spec
    assert spec.config() == read_config(path) == Config.model_validate(spec.config().stored())


def test_the_trainer_skips_every_key_that_the_launcher_adds():
    assert Spec.model_fields.keys() - Config.model_fields.keys() <= set(LAUNCHER_KEYS)


def test_a_run_is_found_although_the_rest_of_its_spec_is_wrong(tmp_path):
    broken = "name: run\ntask: gone.py:A\ntrain: {x: 1, x: 2}\ns3: {region: north}\n"
    url, s3 = locate_run(spec_file(tmp_path, broken))
    assert (url, s3.region) == (f"{tmp_path}/runs/run", "north")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name: ../up", "must be safe"),
        ("name: a\nstorge: out", "did you mean 'storage'"),
        ("a: 1", "missing"),
    ],
)
def test_a_run_is_not_looked_for_in_the_wrong_place(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        locate_run(spec_file(tmp_path, text))


def test_reading_a_spec_imports_nothing_heavy(tmp_path):
    code = (
        "import pathlib, sys; from launcher.spec import load_spec; load_spec(pathlib.Path(sys.argv[1]));"
        "print(*{'torch', 'numpy', 'boto3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, spec_file(tmp_path)]).strip() == b""


@seeded
@given(st.integers(0, len(FULL)), st.integers(0, 12), st.binary(max_size=8) | junk.map(str.encode))
def test_no_damage_to_a_file_gives_a_traceback(tmp_path_factory, start, length, inserted):
    damaged = FULL.encode()[:start] + inserted + FULL.encode()[start + length :]
    assert_loads_or_is_refused(spec_file(tmp_path_factory.getbasetemp(), damaged))


@seeded
@given(
    st.sampled_from([".".join(keys) for keys in all_keys(Spec)]), st.just("") | junk.map(".".__add__), junk
)
def test_no_value_for_any_key_gives_a_traceback(tmp_path_factory, key, below, value):
    assert_loads_or_is_refused(spec_file(tmp_path_factory.getbasetemp(), FULL), [f"{key}{below}={value}"])
