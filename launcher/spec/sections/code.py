"""The spec's keys for its code and what that needs installed."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from trainer.config.credentials import has_credentials
from trainer.config.section import Section
from trainer.config.units import Bytes


class Code(Section):
    """What is frozen at submit. See [code.md](code.md)."""

    max_size: Bytes = 100 * 2**20
    """The most that is frozen, such as `1Gi`. The default is `100Mi`."""
    ignore: tuple[str, ...] = ()
    """Further `.gitignore` patterns, which outrank that file's. One that starts with `!` takes files in."""


def _check_command(command: str) -> str:
    if not command.strip() or "\0" in command:
        raise ValueError("must be a shell command, such as `pip install timm`")
    if has_credentials(command):
        raise ValueError(
            "holds a password, and `setup` is stored with the run; put it under `env` and write $NAME here"
        )
    return command


def _as_list(commands: Any) -> Any:
    return [commands] if isinstance(commands, str) else commands


Commands = Annotated[
    tuple[Annotated[str, AfterValidator(_check_command)], ...],
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]
