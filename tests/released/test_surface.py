"""What users' programs rely on. Lines may be added to the lists beside this file, and never changed."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from trainer.moved import MOVED

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASED = [line.split() for line in (HERE / "modules-91581ef.txt").read_text().splitlines()]


def documented():
    rows = re.findall(r"^\| `([\w.]+)` \| (`.*?) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    return {module: re.findall(r"`(\w+)`", names) for module, names in rows}


def describe(path, thing):
    """A line for each function, with its arguments, and for each attribute."""
    if inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        bare = [
            one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
            for one in parameters
        ]
        yield f"{path}{inspect.Signature(bare)}".replace("Ellipsis", "...")
    elif inspect.isclass(thing):
        own = [
            kind
            for kind in thing.__mro__
            if kind.__module__.startswith(("trainer", "components", "launcher"))
        ]
        members = {name: None for kind in own for name in inspect.get_annotations(kind)}
        members |= {name: member for kind in reversed(own) for name, member in vars(kind).items()}
        yield path
        for name, member in members.items():
            if name == "__init__" or not name.startswith(("_", "test_", "model_")):
                yield from describe(f"{path}.{name}", member if inspect.isfunction(member) else None)
    else:
        yield path


def surface():
    return {
        line
        for module, names in documented().items()
        for name in names
        for line in describe(f"{module}.{name}", getattr(import_module(module), name))
    }


def test_the_public_names_and_their_arguments_are_as_frozen():
    assert surface() == set((HERE / "surface.txt").read_text().splitlines())


def test_the_manual_lists_all_that_a_package_exports():
    for path in ROOT.glob("[tcl]*/**/__init__.py"):
        if "__all__" in path.read_text():
            name = ".".join(path.parent.relative_to(ROOT).parts)
            assert set(import_module(name).__all__) == set(documented()[name])


def test_every_released_module_imports_with_its_names(tmp_path):
    """In a process of its own, where no new path has been imported first."""
    # One runs the command when it is imported, and one readies a fork server, so it comes last.
    imports = [
        f"from {module} import {', '.join(names)}" if names else f"import {module}"
        for module, *names in RELEASED
        if module not in ("launcher.__main__", "components.warm")
    ]
    program = "\n".join(["import os; os.environ['LAUNCHER_RUN'] = '/'", *imports, "import components.warm"])
    subprocess.run([sys.executable, "-P", "-c", program], check=True, cwd=tmp_path)


def test_the_table_holds_only_released_paths_and_a_moved_module_is_the_same_object():
    assert MOVED.keys() <= {module for module, *_ in RELEASED}
    assert import_module("trainer.plan") is import_module("trainer.data.plan")
    with pytest.raises(ImportError):
        from trainer.loop import Absent  # noqa: F401


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("components.agent", "usage"),
        ("components.torchx_node", "usage"),
        ("components.script.escort", "LAUNCHER_SCRIPT"),
        ("launcher.schedulers.supervisor", "usage"),
        ("launcher.schedulers.slurm.allocation", "required positional"),
        ("launcher.schedulers.slurm.deputy", "batch_host"),
        ("trainer.sinks", "usage"),
    ],
)
def test_a_program_that_a_queued_job_names_gets_as_far_as_missing_its_arguments(tmp_path, program, words):
    """Those that import torch are started by their released paths in the tests of their commands."""
    done = subprocess.run([sys.executable, "-P", "-m", program], cwd=tmp_path, capture_output=True, text=True)
    assert words in done.stderr
