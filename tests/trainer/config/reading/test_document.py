import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config.reading.reader import read_config
from trainer.errors import ConfigError

SCALARS = {
    "1e-4": 1e-4,
    "10_000": 10_000,
    "-3": -3,
    "0x1f": 31,
    "True": True,
    "null": None,
    "no": "no",
    "12:00:00": "12:00:00",
    "2024-01-31": "2024-01-31",
    "007": "007",
    "'5'": "5",
    "[1e3, off]": [1000.0, "off"],
    "{1: a}": {"1": "a"},
}
ALIAS_BOMB = "args:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize(("typed", "meant"), SCALARS.items())
def test_a_value_means_the_same_in_the_file_and_in_a_flag(tmp_path, typed, meant):
    path = spec_file(tmp_path, f"{SMALLEST}args:\n  in_file: {typed}\n")
    args = read_config(path, [f"args.in_flag={typed}"]).args
    assert repr(args) == repr({"in_file": meant, "in_flag": meant})


def test_keys_that_take_text_keep_the_spelling(tmp_path):
    text = SMALLEST.replace("run", "1.10") + "env: {A: 1.10, B: True, C: 0755, D: 1e3, E: no}"
    config = read_config(spec_file(tmp_path, text))
    assert config.name == "1.10"
    assert config.env == {"A": "1.10", "B": "True", "C": "0755", "D": "1e3", "E": "no"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = f"{SMALLEST}args: {{city: Zürich}}\n".replace("\n", line_end)
    assert read_config(spec_file(tmp_path, text.encode(encoding))).args == {"city": "Zürich"}
    assert refusal(tmp_path, f"{text}oops: 1".encode(encoding)).startswith("spec.yaml:7: oops")


def test_a_legacy_encoding_passes_in_a_comment_but_is_never_guessed_in_a_value(tmp_path):
    assert read_config(spec_file(tmp_path, f"# Zürich\n{SMALLEST}".encode("cp1252"))).name == "run"
    for line in ("args: {city: Zürich}", "args: {Zürich: 1}"):
        message = refusal(tmp_path, (SMALLEST + line).encode("cp1252"))
        assert message.startswith("spec.yaml:6: args.")
        assert "save the spec as UTF-8" in message


def test_text_pasted_with_no_break_spaces_and_document_markers_works(tmp_path):
    pasted = "---\n" + SMALLEST.replace(" ", "\xa0") + "---\n"
    assert read_config(spec_file(tmp_path, pasted)) == read_config(spec_file(tmp_path))


def test_merged_keys_yield_to_own_keys_and_a_flag_changes_only_one_alias(tmp_path):
    path = spec_file(tmp_path, SMALLEST + "args: {a: &a {x: 1, y: 2}, b: {y: 3, <<: *a}, c: *a}")
    args = read_config(path, ["args.c.x=9"]).args
    assert args == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 9, "y": 2}}


UNREADABLE = {
    "repeated key": (SMALLEST + "  batch_size: 4", "6: train.batch_size: is given twice (first on line 5)"),
    "tab": (SMALLEST + "\tseed: 1", "indent with spaces"),
    "open bracket": (SMALLEST + "args: {a: 1\nenv: {}\n", "6: not valid YAML"),
    "backslashes": (SMALLEST + r'storage: "C:\runs\year"', "use single quotes"),
    "python tag": (SMALLEST + "args: !!python/name:os.getcwd", "6: YAML tags are not supported"),
    "two documents": (f"{SMALLEST}---\n{SMALLEST}", "7: a second document"),
    "empty": ("# nothing\n", "1: the spec is empty"),
    "list": ("- a", "1: the spec is not made of `key: value` lines"),
    "binary": ("name: a\n\x01", "2: U+0001 is not text"),
    "oversized": (SMALLEST + "#" * 2**20, "larger than 1 MiB"),
    "alias bomb": (SMALLEST + ALIAS_BOMB, "too many values"),
    "text bomb": (f"args: [&a {'x' * 50_000}{', *a' * 50}]", "too many values"),
    "cycle": (SMALLEST + "args: &a {b: *a}", "6: this alias has no finished anchor"),
    "deep": ("args: " + "[" * 40 + "]" * 40, "1: nested more than 32 deep"),
    "bottomless": ("args: " + "[" * 100_000, "keep data in files"),
    "fenced": (f"```yaml\n{SMALLEST}```", "1: ``` is Markdown"),
}


@pytest.mark.parametrize(("text", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    message = refusal(tmp_path, text)
    assert message.startswith("spec.yaml:")
    assert cause in message


@pytest.mark.parametrize(("name", "cause"), [("absent.yaml", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file_is_named(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=f"cannot read the spec: {cause}"):
        read_config(tmp_path / name)
