"""The Ray Jobs API of a cluster."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from components.ray_train import require_ray
from trainer.errors import ConfigError, FatalError

ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")


class UnknownJob(FatalError):
    """The cluster has no such job, as after a restart of its head."""


@contextlib.contextmanager
def jobs_client(address: str) -> Iterator[Any]:
    """A `JobSubmissionClient`. Its failures inside the block become messages for the user."""
    require_ray()
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    try:
        with _without_address_variables():
            client = JobSubmissionClient(address)
        yield client
    except AuthenticationError:
        raise ConfigError(
            f"The Ray cluster at {address} refused the token, or needs one. "
            "Export its token as RAY_AUTH_TOKEN, or a file that holds it as RAY_AUTH_TOKEN_PATH."
        ) from None
    except OSError as error:
        raise FatalError(f"The Ray cluster at {address} cannot be reached: {error}") from None
    except (RuntimeError, ValueError) as error:
        kind = UnknownJob if "status code 404" in str(error) else FatalError
        raise kind(f"The Ray cluster at {address} refused: {error}") from None


@contextlib.contextmanager
def _without_address_variables() -> Iterator[None]:
    """The client lets them outrank its argument, which would send a run's cancel to another cluster."""
    hidden = {name: os.environ.pop(name) for name in ADDRESS_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
