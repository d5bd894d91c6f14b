"""The `launcher` command: in a process of its own, or in this one where it starts nothing."""

import subprocess

from click.testing import CliRunner

from launcher import cli
from tests.support.runs import LAUNCHER


def launcher(*arguments, cwd, expect=0, **options):
    command = [LAUNCHER, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == expect and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def invoke(*arguments, input=None):
    """A mistake is raised as the `ConfigError` that the command would print."""
    return CliRunner().invoke(cli.launcher, list(map(str, arguments)), input=input, catch_exceptions=False)
