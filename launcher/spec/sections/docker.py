"""The `docker` section of a spec."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from trainer.config.section import Section
from trainer.config.units import Bytes


class Mount(Section):
    """A folder or file of this machine, in every container."""

    shorthand = "source"
    path_keys = ("source",)

    source: Annotated[str, Field(min_length=1)]
    """Its path here, relative to the spec."""
    path: str | None = None
    """Its path in the containers. Default: the same."""
    read_only: bool = False
    """Whether writing is refused."""

    @field_validator("source")
    @classmethod
    def _is_one_path(cls, source: str) -> str:
        if ":/" in source:
            raise ValueError("is one path; for two, write {source: /here, path: /there}")
        return source

    @field_validator("path")
    @classmethod
    def _is_absolute(cls, path: str | None) -> str | None:
        if path is not None and not path.startswith("/"):
            raise ValueError("must be an absolute path, such as /data")
        return path


class DockerSettings(Section):
    """For `--scheduler docker`."""

    mounts: tuple[Mount, ...] = ()
    """What to mount, beside the spec's folder, the run's folder and `train.init_from`."""
    mount_spec_folder: bool = True
    """Turn it off for an engine on another machine. The code is frozen either way."""
    shared_memory: Bytes | None = None
    """The most that `/dev/shm` may hold. Default: `resources.memory`, else 8Gi."""
    network: str | None = None
    """A Docker network. Default: `bridge`, or `host` for an S3 endpoint on localhost."""
    user: str | None = None
    """As for `docker run --user`. Default: you, with your groups, so that what is written is yours."""
    copy_credentials: bool = True
    """Hands on the AWS keys that you submit with. Turn it off where containers get a role of their own."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """When the image is pulled."""
