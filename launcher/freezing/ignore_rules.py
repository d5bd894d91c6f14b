"""`.gitignore` files, read as git reads them, whether or not git is installed."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from trainer.text import decode


@dataclass(frozen=True)
class _Rule:
    prefix: str
    """The folder that the pattern is relative to, with a final slash."""
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool

    def names(self, path: str, is_folder: bool) -> bool:
        if (self.only_folders and not is_folder) or not path.startswith(self.prefix):
            return False
        match = self.regex.search(path[len(self.prefix) :])
        # pathspec's group marks a match of a parent folder, and a walk has judged those on its way down.
        return match is not None and match.lastgroup is None


@dataclass(frozen=True)
class IgnoreRules:
    rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """What the folder inherits from its repository: nothing, if that would ignore it as a whole."""
        chain = [folder, *folder.parents]
        top = next((index for index, parent in enumerate(chain) if (parent / ".git").exists()), None)
        if top is None:
            return cls()
        rules = cls().with_file(chain[top], ".git/info/exclude")
        for index in range(top, 0, -1):
            rules = rules.with_file(chain[index])
            if rules.verdict(str(chain[index - 1]), is_folder=True):
                return cls()
        return rules

    def with_file(self, folder: Path, name: str = ".gitignore") -> "IgnoreRules":
        try:
            data = (folder / name).read_bytes()
        except OSError:
            return self
        return self.with_patterns(folder, decode(data, errors="replace").splitlines())

    def with_patterns(self, folder: Path, lines: Iterable[str]) -> "IgnoreRules":
        rules, prefix = list(self.rules), f"{str(folder).rstrip('/')}/"
        for line in lines:
            only_folders = line.rstrip().endswith("/")
            with contextlib.suppress(ValueError, re.error):  # Git, too, skips a malformed pattern.
                for one in GitIgnoreSpec.from_lines([line.rstrip()[:-1] if only_folders else line]).patterns:
                    if one.regex and one.include is not None:
                        rules.append(_Rule(prefix, one.regex, one.include, only_folders))
        return IgnoreRules(tuple(rules))

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether the last pattern that names this very entry ignores it. None if none names it."""
        return next((rule.ignores for rule in reversed(self.rules) if rule.names(path, is_folder)), None)
