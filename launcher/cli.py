"""The `launcher` command."""

import sys
from importlib import import_module

import click

from trainer.errors import ConfigError, FatalError

COMMANDS = {
    "init": "start",
    "validate": "start",
    "doctor": "doctor",
    "submit": "start",
    "fork": "start",
    "drill": "drill",
    "status": "observe",
    "logs": "observe",
    "list": "observe",
    "compare": "observe",
    "report": "monitoring",
    "monitor": "monitoring",
    "scale": "control",
    "cancel": "control",
    "profile": "control",
    "delete": "control",
    "checkpoints": "results",
    "evaluate": "results",
    "predict": "results",
    "export": "results",
}
"""Each command's module in `launcher.commands`, where it is the function `<name>_command`."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f"launcher.commands.{COMMANDS[cmd_name]}"), f"{cmd_name}_command"
        )
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="elastic-launcher")
def launcher() -> None:
    """Trains a PyTorch task from one YAML spec, on machines that come and go.

    RUN is a spec file, or a run's name, folder or URL. Bad input exits with 2.
    """


def main() -> None:
    from trainer.storage import StorageError

    try:
        launcher(prog_name="launcher")
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
