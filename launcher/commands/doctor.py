"""`launcher doctor`: finds what would stop a submit, and says how to mend it."""

import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

from launcher.commands import gpu_checkup
from launcher.commands.observe import set_option
from launcher.gpus import torch_version, visible_gpus
from launcher.runs import submitting
from launcher.schedulers import find_scheduler
from launcher.schedulers.base import Finding
from launcher.spec.model import Spec, load_spec
from launcher.views import display
from trainer.config.units import number_of
from trainer.config.values import is_url
from trainer.errors import ConfigError, FatalError
from trainer.storage import StorageError, check_storage, open_storage

_LEVEL_WIDTH = 9


@click.command("doctor")
@click.argument("spec_path", metavar="[SPEC]", type=click.Path(path_type=Path), required=False)
@click.option("--scheduler", "-s", "name", default="local", show_default=True, help="Where it is to run.")
@set_option
def doctor_command(spec_path: Path | None, name: str, overrides: tuple[str, ...]) -> None:
    """Checks access, rights, storage and GPUs. It starts nothing, and exits with 1 on a problem."""
    scheduler, launch = find_scheduler(name), None
    checks: list[Callable[[], Iterable[Finding]]] = []
    if spec_path:
        spec, warning = submitting.with_gpus(load_spec(spec_path, overrides), scheduler)
        if warning:
            checks.append(lambda: [Finding("warning", warning.removeprefix("WARNING: "))])
        launch = submitting.next_launch(spec, spec_path.parent.resolve(), attached=False)
        checks.append(lambda: _check_storage(spec))
    elif overrides:
        raise ConfigError("--set changes a spec; name one.")
    if name == "local":
        checks.append(lambda: _check_this_machine(launch.spec if launch else None))
    # Containers have neither this machine's adapters nor its libraries, so their schedulers judge.
    if name not in ("docker", "kubernetes") and (_spans_gpu_nodes(launch.spec) if launch else visible_gpus()):
        checks.append(gpu_checkup.check_network)
    healthy = True
    for check in (*checks, lambda: scheduler.doctor(launch)):
        for finding in _with_errors_as_problems(check):
            print(_describe(finding), flush=True)
            healthy = healthy and finding.level != "problem"
    sys.exit(0 if healthy else 1)


def _check_storage(spec: Spec) -> Iterator[Finding]:
    # A bucket's rights may go by prefix. A folder would be made by trying it, and look like a run.
    url = spec.run_url if is_url(spec.storage) or Path(spec.run_url).is_dir() else spec.storage
    check_storage(open_storage(url, spec.s3))
    yield Finding("ok", f"{url} can be written, read and listed, and has conditional writes.")


def _spans_gpu_nodes(spec: Spec) -> bool:
    return spec.resources.nodes.max > 1 and spec.resources.gpus_per_node > 0


def _check_this_machine(spec: Spec | None) -> Iterator[Finding]:
    if not (torch := torch_version()):
        yield Finding("problem", "torch is not installed.", "Run `pip install torch`.")
        return
    gpus = len(visible_gpus())
    yield Finding("ok", f"This machine has torch {torch} and {number_of(gpus, 'GPU')}.")
    wanted = bool(spec and spec.resources.gpus)
    if torch.endswith("+cpu") and (gpus or wanted):
        text = "This build of torch cannot use a GPU."
        yield Finding("problem" if wanted else "warning", text, "Install its CUDA build.")
    elif gpus:
        yield from gpu_checkup.check_gpus("problem" if wanted or not spec else "warning")


def _with_errors_as_problems(check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except (FatalError, StorageError) as error:
        yield Finding("problem", str(error))


def _describe(finding: Finding) -> str:
    text = textwrap.indent(f"{finding.text}\n{finding.remedy}", " " * _LEVEL_WIDTH).strip()
    return display.printable(f"{finding.level:<{_LEVEL_WIDTH}}{text}")
