"""The `ray` section of a spec."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat

from trainer.config.section import Section
from trainer.config.units import Seconds
from trainer.config.values import Arguments


def check_address(address: str) -> str:
    if "@" in address or "?" in address:
        raise ValueError("must not hold credentials, since it is stored with the run; export RAY_AUTH_TOKEN")
    url = urlsplit(address)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("must be the URL of the cluster's dashboard, such as http://head:8265")
    return address.rstrip("/")


def _check_runtime_env(runtime_env: dict[str, object]) -> dict[str, object]:
    for key, instead in {"env_vars": "use `env`", "working_dir": "the spec's folder is frozen"}.items():
        if key in runtime_env:
            raise ValueError(f"cannot have {key}; {instead}")
    return runtime_env


class RaySettings(Section):
    """For `--scheduler ray`."""

    address: Annotated[str, AfterValidator(check_address)] | None = None
    """The dashboard's URL. Default: `RAY_API_SERVER_ADDRESS` or `RAY_ADDRESS`, else a Ray on this box."""
    python: str = "python"
    """The interpreter on the cluster's head that has Ray and this package."""
    resources: dict[str, PositiveFloat] = Field(default={})
    """Custom Ray resources of each worker, such as `{"accelerator_type:H100": 0.001}`."""
    resize_every: Seconds = 60.0
    """How often Ray Train looks for room for more workers."""
    runtime_env: Annotated[Arguments, AfterValidator(_check_runtime_env)] = Field(default={})
    """The job's Ray runtime environment, such as `{pip: [timm]}`."""
