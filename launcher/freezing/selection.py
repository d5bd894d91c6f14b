"""Which files of a folder are frozen: those that git would not ignore, less what must never be stored."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from launcher.freezing.ignore_rules import IgnoreRules
from launcher.spec.model import Spec
from launcher.spec.plugins import installed_schedulers
from trainer.config.credentials import HIDDEN_VARIABLE, is_secret_variable

_NEVER = re.compile(
    r"""
    \.env.* | .*\.env | \.git | \.hg | \.svn | \.direnv | \.venv
    | __pycache__ | .*\.py[co] | \.cache | \..*_cache | \.hypothesis | \.ipynb_checkpoints | \.tox | \.nox
    | node_modules | \.DS_Store | \..*\.sw[op] | .*~
    | \.aws | \.azure | \.docker | \.gnupg | \.kube | \.ssh | \.config | \.huggingface | \.kaggle
    | [._]netrc | \.git-credentials | \.npmrc | \.pgpass | \.pypirc | \.s3cfg | \.boto | \.vault-token
    | id_(rsa|dsa|ecdsa|ed25519) | .*\.(key|p12|pfx|jks|tfstate) | kubeconfig(\.ya?ml)? | kaggle\.json
    | \.?(credentials|secrets?)\.(json|ya?ml|toml|ini|txt|csv) | \.secrets? | client_secret.*\.json
    | lightning_logs | mlruns | slurm-.*\.out | nohup\.out
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_NEVER_UNLESS_A_PACKAGE = ("wandb", "secrets", "credentials")
_MARKS_OF_FOREIGN_FOLDERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "submissions/000001/submission.json")
_SOURCE = re.compile(r".*\.(py|sh|ya?ml|toml|cfg|ini)|(requirements|constraints).*\.txt", re.DOTALL)
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|\naws_secret_access_key\s*=")
_KEY_OF_A_SPEC = re.compile(rb"(task|script|extends|env|notify)[\"']?\s*:")
_LARGEST_INSPECTED = 2**20


@dataclass(frozen=True)
class Selection:
    storage: Path | None
    overrides: IgnoreRules
    """The spec's own patterns, which outrank the ignore files."""
    only_sources: bool = False

    def files(self, folder: Path, names: Collection[str] | None = None) -> Iterator[tuple[Path, int]]:
        """Each file and its size, under those `names` or all. A link's target may exist only here."""
        return self._walk(folder, IgnoreRules.above(folder), (folder.resolve(),), names)

    def _walk(
        self, folder: Path, rules: IgnoreRules, trail: tuple[Path, ...], names: Collection[str] | None = None
    ) -> Iterator[tuple[Path, int]]:
        rules = rules.with_file(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return
        for entry in (entry for entry in entries if names is None or entry.name in names):
            try:
                if entry.is_dir():
                    if self._admits(entry, rules, True) and self._enters(Path(entry), trail):
                        yield from self._walk(Path(entry), rules, (*trail, Path(entry).resolve()))
                elif entry.is_file() and self._admits(entry, rules, False):
                    yield Path(entry), entry.stat().st_size
            except OSError:  # It has just gone, or is a loop of links, or is closed to this user.
                continue

    def _admits(self, entry: os.DirEntry[str], rules: IgnoreRules, is_folder: bool) -> bool:
        if (self.only_sources and not is_folder and not _SOURCE.fullmatch(entry.name)) or _is_barred(entry):
            return False
        verdict = self.overrides.verdict(entry.path, is_folder)
        return not (rules.verdict(entry.path, is_folder) if verdict is None else verdict)

    def _enters(self, folder: Path, trail: tuple[Path, ...]) -> bool:
        real = folder.resolve()
        if real == self.storage or any(passed.is_relative_to(real) for passed in trail):
            return False
        if self.only_sources and folder.is_symlink() and not any(folder.glob("*.py")):
            return False  # Most likely a data set on a slow file system.
        return not any((folder / mark).exists() for mark in _MARKS_OF_FOREIGN_FOLDERS)


def _is_barred(entry: os.DirEntry[str]) -> bool:
    if entry.name in _NEVER_UNLESS_A_PACKAGE and not Path(entry, "__init__.py").exists():
        return True
    names = [entry.name, *([Path(entry).resolve().name] if entry.is_symlink() else [])]
    return any(map(_NEVER.fullmatch, names))


def may_hold_secrets(path: Path, data: bytes, secret_names: Collection[str] = ()) -> bool:
    """A private key under any name, or a spec, whose `env` is stored only with its secrets taken out."""
    if path.suffix == ".py" or len(data) > _LARGEST_INSPECTED:
        return False
    text = data.replace(b"\0", b"")  # So that UTF-16 matches too.
    return bool(_KEY.search(text) or (_KEY_OF_A_SPEC.search(text) and _is_spec(data, secret_names)))


def _is_spec(data: bytes, secret_names: Collection[str]) -> bool:
    try:
        document = yaml.compose(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError):
        return False
    entries = _entries(document)
    if not entries.keys() <= Spec.model_fields.keys() | installed_schedulers().names:
        return False
    if "extends" in entries or ("name" in entries and entries.keys() & {"task", "script"}):
        return True
    # This may be a base spec, or a file that the task reads. So it stays, unless it does hold a secret.
    return "webhook" in _entries(entries.get("notify")) or any(
        name in (HIDDEN_VARIABLE, *secret_names) or is_secret_variable(name, str(node.value))
        for name, node in _entries(entries.get("env")).items()
    )


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
