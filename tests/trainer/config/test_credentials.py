import json
from urllib.parse import quote

import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config.credentials import secret_masker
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


KEY = "-----BEGIN KEY-----\r\nMIIEvQIBADANBgkq\r\nZw==\r\n-----END KEY-----\r\n"


@pytest.mark.parametrize(
    ("name", "value", "telling"),
    [
        ("PRIVATE_KEY", KEY, ["MIIE", "Zw=="]),
        ("HF_TOKEN", "hf_0123456789\n", ["0123"]),
        ("DB_PASSWORD", SECRET, [SECRET]),
        ("DB_PASS", "1234567", ["1234"]),
        ("PASSWORD", "first'é\\\"second", ["first", "second"]),
    ],
    ids=["lines", "newline", "short", "digits", "escapes"],
)
def test_a_secret_is_masked_however_it_is_printed(monkeypatch, name, value, telling):
    monkeypatch.setenv(name, value)
    masked = secret_masker()
    for show in (str, str.strip, repr, json.dumps, quote, lambda text: repr(text.encode())):
        shown = "\n".join(map(masked, f"got {show(value)}.".split("\n")))
        assert "***" in shown and not any(part in shown for part in telling), shown


def test_the_parts_of_a_secret_are_masked_once_a_program_has_taken_it_apart(monkeypatch):
    monkeypatch.setenv("DATABASE", "postgres://me:p%40ssw0rd@db/x")
    monkeypatch.setenv("ACCOUNT_KEY", json.dumps({"private_key": KEY}, indent=2))
    assert secret_masker()("{me:p@ssw0rd} MIIEvQIBADANBgkq") == "{me:***} ***"


def test_ordinary_values_under_secret_names_garble_no_text(monkeypatch):
    settings = {"USE_AUTH": "true", "SHOW_PASSWORD": "False", "HAS_SECRET": "1", "MAX_TOKEN": "4096"}
    for name, value in (settings | {"LABEL_KEY": "labels", "PASSWORD": "test", "NO_TOKEN": " \n"}).items():
        monkeypatch.setenv(name, value)
    text = "true False: step 1 of 4096, with the latest labels"
    assert secret_masker()(f"{text} and password=test") == f"{text} and password=***"
