import json

import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config.reading.reader import read_config

SECRET = "hunter2"


def test_secret_variables_are_handed_over_but_never_stored(tmp_path):
    names = ["HF_TOKEN", "MY_SECRET_X", "PGPASSWORD", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID", "npm_token"]
    secret = dict.fromkeys(names, SECRET) | {"DATABASE": f"postgres://me:{SECRET}@db/x"}
    plain = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "5", "INDEX": "http://host:80/a@b"}
    config = read_config(spec_file(tmp_path, f"{SMALLEST}env: {json.dumps(secret | plain)}"))
    assert config.env == secret | plain
    assert config.secrets() == secret
    assert config.stored()["env"] == plain
    assert SECRET not in json.dumps(config.stored()) + repr(config)


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("args", f"{{api_key: {SECRET}}}", "environment variable"),
        ("args", f"{{hub: [{{hfToken: {SECRET}}}]}}", "environment variable"),
        ("args", f"{{password: {SECRET}}}", "environment variable"),
        ("args", f"{{url: 'https://me:{SECRET}@host'}}", "environment variable"),
        ("storage", f"s3://me:{SECRET}/x@bucket", "s3.profile"),
        ("s3", f"{{endpoint: 'http://me:{SECRET}@host'}}", "s3.profile"),
        ("s3", f"{{secret_key: {SECRET}}}", "unknown key"),
        ("env", f"[HF_TOKEN={SECRET}]", "key: value"),
        ("env", f"{{HF_TOKEN={SECRET}}}", "NAME: value"),
        ("env", f"{{HF_TOKEN {SECRET}}}", "NAME: value"),
        ("env", f"{{HF_TOKEN: *{SECRET}}}", "quote"),
        ("env", f"{{HF_TOKEN: !{SECRET} }}", "quote"),
        ("env", f"{{HF_TOKEN: '{SECRET}}}", "close the quotes"),
    ],
)
def test_a_misplaced_secret_is_refused_without_being_repeated(tmp_path, key, value, remedy):
    in_file = refusal(tmp_path, f"{SMALLEST}{key}: {value}")
    in_flag = refusal(tmp_path, overrides=[f"{key}={value}"])
    for message in (in_file, in_flag):
        assert remedy in message
        assert SECRET not in message


def test_a_models_own_tokens_and_keys_are_ordinary_arguments(tmp_path):
    args = {
        "pad_token": "<p>",
        "eos_token": "</s>",
        "image_key": "jpg",
        "api_key_file": "k",
        "hf_token": None,
    }
    assert read_config(spec_file(tmp_path, f"{SMALLEST}args: {json.dumps(args)}")).args == args
