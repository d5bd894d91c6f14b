"""The `slurm` section of a spec."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from trainer.config.section import Inside, Keys, Section

_RESERVED = {
    **{name: f"set `slurm.{name}`" for name in ("partition", "account", "qos", "time", "constraint")},
    **dict.fromkeys(("nodes", "cpus-per-task", "mem"), "set `resources`"),
    # Each node's srun would ask for the job's whole --gpus, and --gpus-per-task needs that or --ntasks.
    **dict.fromkeys(("gpus", "gpus-per-task"), "set `resources.gpus`, or the directive gpus-per-node"),
    **dict.fromkeys(("output", "error"), "set `slurm.log_dir`"),
    **dict.fromkeys(
        ("job-name", "ntasks", "ntasks-per-node", "signal", "open-mode", "no-kill", "export", "export-file"),
        "the launcher relies on its own",
    ),
    **dict.fromkeys(
        ("array", "wrap", "wait", "clusters", "test-only"), "the launcher could not follow such a job"
    ),
}
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)


def time_in_seconds(time: str) -> int:
    """Reads each of sbatch's six forms."""
    if not (match := _TIME.fullmatch(time)):
        raise ValueError('must be minutes, "hours:minutes:seconds" or "days-hours", such as "4:00:00"')
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1)
    return 86400 * int(days or 0) + sum(int(part or 0) * unit for part, unit in zip(parts, units))  # noqa: B905


def _check_time(time: str) -> str:
    time_in_seconds(time)
    return time


def _check_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be one line of text")
    return text


def _check_mount(mount: str) -> str:
    if not re.fullmatch(r"/[^,:]*(:/[^,:]*(:r[ow])?)?", mount):
        raise ValueError("must be /path, /host/path:/container/path, or that with :ro, and hold no comma")
    return mount


def _check_directives(directives: dict[str, Any]) -> dict[str, Any]:
    causes: dict[Keys, str] = {}
    for name, value in directives.items():
        # sbatch takes any prefix of an option for the option.
        meant = name if name in _RESERVED else next((key for key in _RESERVED if key.startswith(name)), None)
        if not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
            causes[(name,)] = "write the long name of an sbatch option without its dashes, such as mail-type"
        elif meant:
            causes[(name,)] = f"--{meant} cannot be set here; {_RESERVED[meant]}"
        elif not isinstance(value, str | int | float) or not str(value).isprintable():
            causes[(name,)] = "must be one line of text, or true for an option that takes no value"
    if causes:
        raise Inside(causes)
    return directives


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Line = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_check_line)]


class SlurmSettings(Section):
    """For `--scheduler slurm`."""

    path_keys = ("log_dir",)

    partition: _Line | None = None
    """One partition, or several with commas between them."""
    account: _Line | None = None
    """The account to charge."""
    qos: _Line | None = None
    """The quality of service."""
    time: Annotated[_Line, AfterValidator(_check_time)] | None = None
    """The limit of one allocation, such as `"4:00:00"`. The run then goes on in another."""
    constraint: _Line | None = None
    """Features that the nodes must have."""
    gpu_type: _Line | None = None
    """The type in `--gres=gpu:TYPE:N`."""
    directives: Annotated[dict[str, Any], AfterValidator(_check_directives)] = Field(default={})
    """More sbatch options by their long names, such as `{exclusive: true, mail-type: FAIL}`."""
    setup: Annotated[tuple[str, ...], BeforeValidator(_one_as_list)] = ()
    """Shell lines for the batch script, such as `module load cuda`. All nodes get what they export."""
    container: Literal["apptainer", "pyxis"] | None = None
    """What runs `image`. Default: nothing, so the run uses the submitter's environment."""
    mounts: tuple[Annotated[_Line, AfterValidator(_check_mount)], ...] = ()
    """For a container: `/path`, or `/host/path:/container/path[:ro]`."""
    log_dir: _Line | None = None
    """For SLURM's own output. Default: `slurm/` in the run's folder, or `slurm-logs/` beside an S3 spec."""
