"""A Docker engine, through the official client. Its errors come out as ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainer.errors import ConfigError, FatalError

try:
    import docker
except ModuleNotFoundError as error:
    raise ConfigError(
        "The docker scheduler needs the `docker` extra. In a checkout: pip install '.[docker]'"
    ) from error

Container = dict[str, Any]
"""What `docker inspect` prints."""


class Engine:
    def __init__(self) -> None:
        with _explained():
            self._api = docker.from_env().api

    @property
    def is_local(self) -> bool:
        return str(self._api.base_url) == "http+docker://localhost"

    def info(self) -> dict[str, Any]:
        with _explained():
            return dict(self._api.info())

    def has_image(self, image: str) -> bool:
        with _explained(), contextlib.suppress(docker.errors.NotFound):
            return bool(self._api.inspect_image(image))
        return False

    def pull(self, image: str) -> None:
        with _explained():
            for message in self._api.pull(image, stream=True, decode=True):
                if "error" in message:
                    raise ConfigError(f"Docker refused: {message['error']}")

    def create(self, name: str, body: dict[str, Any]) -> str:
        with _explained():
            return str(self._api.create_container_from_config(body, name)["Id"])

    def find(self, label: str, value: str) -> list[Container]:
        found = []
        with _explained():
            for entry in self._api.containers(all=True, filters={"label": f"{label}={value}"}):
                with contextlib.suppress(docker.errors.NotFound):
                    found.append(self._api.inspect_container(entry["Id"]))
        return found

    def start(self, container: str) -> None:
        with _explained():
            self._api.start(container)

    def stop(self, container: Container) -> None:
        with _explained(), contextlib.suppress(docker.errors.NotFound):
            self._api.stop(container["Id"], timeout=container["Config"]["StopTimeout"])

    def remove(self, container: str) -> None:
        with _explained():
            try:
                self._api.remove_container(container, force=True, v=True)
            except docker.errors.APIError as error:
                if error.status_code not in (404, 409):  # Another command has removed it, or is doing so.
                    raise

    def log(self, container: str, lines: int) -> list[str]:
        with _explained(), contextlib.suppress(docker.errors.NotFound):
            return bytes(self._api.logs(container, tail=lines)).decode(errors="replace").splitlines()
        return []


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise ConfigError(f"Docker refused: {error.explanation}") from None
    except (docker.errors.DockerException, OSError) as error:
        raise FatalError(
            f"The Docker engine cannot be reached: {error}. See that `docker info` works, "
            "or point DOCKER_HOST at an engine."
        ) from None
