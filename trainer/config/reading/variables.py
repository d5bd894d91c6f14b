"""`${env:NAME}` and `${env:NAME,default}` in a spec's values."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from trainer.config.credentials import HIDDEN_VARIABLE, is_secret_variable
from trainer.config.problems import Problem
from trainer.config.reading.document import Node
from trainer.config.section import Keys

STORED = "the run's stored spec"
"""The origin of values that have been through all this before."""

_REFERENCE = re.compile(
    r"(?P<escape>\$?)\$\{env:(?:\s*(?P<name>\w+)\s*(?:,(?P<default>[^{}]*))?\})?", re.ASCII
)
_BARE_IN = {"storage": r"\$\{?(?:oc\.env:)?([A-Za-z_]\w*)", "env": r"\$\{(?:oc\.env:)?([A-Za-z_]\w*)[},:]"}
_LEFT_TO_THE_SHELL = (("script",), ("setup",), ("slurm", "setup"))
_WEBHOOK = ("notify", "webhook")


class Remark(NamedTuple):
    """A problem or a warning, with the value that it is about."""

    node: Node
    problem: Problem

    def __str__(self) -> str:
        return f"{self.node.place}: {self.problem}"


class Substitution:
    def __init__(self) -> None:
        self.problems: list[Remark] = []
        self.warnings: list[Remark] = []
        self._declared: set[str] = set()
        """Variables that are secrets because `notify` names them, or `env` lists them."""
        self._hidden: list[str] = []
        """Entries of `env` that are secrets because of where their values come from."""

    def applied_to(self, root: Node, keys: Keys = ()) -> Node:
        listed = str(root.value_at(("env", HIDDEN_VARIABLE)) or "").split()
        self._declared = {match["name"] for match in _REFERENCE.finditer(str(root.value_at(_WEBHOOK)))}
        self._declared.update(listed)
        root = self._below(root, keys)
        if self._hidden and isinstance(root.content, dict):
            env = root.content["env"]
            assert isinstance(env.content, dict)
            names = [*listed, *self._hidden]
            hidden = {HIDDEN_VARIABLE: replace(env, content=" ".join(dict.fromkeys(names)), quoted=True)}
            root = replace(root, content=root.content | {"env": replace(env, content=env.content | hidden)})
        return root

    def _below(self, node: Node, keys: Keys) -> Node:
        # A sweep's values are read as those of the key that they are for.
        meant = tuple(str(keys[2]).split(".")) if keys[:1] == ("sweep",) and keys[2:] else keys
        if any(meant[: len(lines)] == lines for lines in _LEFT_TO_THE_SHELL):
            return node
        if isinstance(node.content, dict):
            return replace(
                node, content={key: self._below(n, (*keys, key)) for key, n in node.content.items()}
            )
        if isinstance(node.content, list):
            return replace(node, content=[self._below(n, (*keys, i)) for i, n in enumerate(node.content)])
        if "$" not in node.content or node.origin == STORED:
            return node
        if meant[0] in _BARE_IN and (
            bare := re.search(_BARE_IN[str(meant[0])], _REFERENCE.sub("", node.content))
        ):
            name = "NAME" if is_secret_variable(str(meant[-1]), node.content) else bare[1]
            cause = f"${{{name}}} stays as it is written; for the variable's value, write ${{env:{name}}}"
            self.warnings.append(Remark(node, Problem(keys, cause)))
        try:
            text = _REFERENCE.sub(lambda match: self._value_of(match, keys), node.content)
        except ValueError as error:
            self.problems.append(Remark(node, Problem(keys, str(error))))
            return node
        # An empty variable is empty text, and no missing value.
        return replace(node, content=text, quoted=node.quoted or not text)

    def _value_of(self, match: re.Match[str], keys: Keys) -> str:
        name, default = match["name"], match["default"]
        if match["escape"]:
            return match[0][1:]
        if not name:
            raise ValueError("write ${env:NAME} or ${env:NAME,default}, or $${env: for that very text")
        if (value := os.environ.get(name)) is None:
            if default is None:
                raise ValueError(f"{name} is not set; export it, or give a default: ${{env:{name},default}}")
            return default.strip()
        if re.search("[\ud800-\udfff]", value):
            raise ValueError(f"{name} has bytes that are not text; set it as UTF-8")
        if (is_secret_variable(name, value) or name in self._declared) and keys[0] != "notify":
            if keys[0] != "env" or len(keys) != 2 or not isinstance(keys[1], str):
                raise ValueError(
                    f"{name} looks like a secret, and this key is stored with the run; pass it under `env`, "
                    "and read os.environ in the task"
                )
            if not is_secret_variable(keys[1]):
                self._hidden.append(keys[1])
        return value
