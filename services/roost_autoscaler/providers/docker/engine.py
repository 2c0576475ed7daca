"""Wraps the calls to a Docker engine, so that each failure names the problem and its fix.

The calls block, so the provider runs them in threads.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from urllib3.exceptions import HTTPError

from roost_autoscaler.providers.interface import ProviderError

_TIMEOUT_S = 60
_DEFAULT_CONTEXT = "default"
_TOOLKIT_FIX = "Install the NVIDIA Container Toolkit on the engine's host"
# Fixes, by a phrase in the engine's message. The engine has no codes for these errors.
_FIXES = {
    "could not select device driver": _TOOLKIT_FIX,
    "no known gpu vendor": _TOOLKIT_FIX,
    "unknown device": "List the host's GPUs in provider.gpus",
    "range of cpus": "Give the node type no more CPUs than the engine has",
    "minimum memory limit": "Give the node type more memory",
    "no space left": "Free some of the engine's disk, as with `docker system prune`",
    "volume": "Check the volumes in the cluster file",
    "network": "Set provider.network to one that `docker network ls` shows",
}
_LOG_FIX = "The engine's log may say more"
_IMAGE_FIX = "Build it, correct its name in the cluster file, or `docker login` to its registry"


class NoImage(ProviderError):
    """The engine does not have the image, which must be pulled first."""


class Engine:
    """A connection to a Docker engine, which is opened at the first call.

    The engine is the one that DOCKER_HOST names, or else the current context's, or else the
    default.
    """

    def __init__(self) -> None:
        self._client: docker.DockerClient | None = None
        self._connecting = threading.Lock()
        self._closed = False
        self._connected_to = ""

    @property
    def name(self) -> str:
        """The engine's description. Once connected, it stays the same if the context changes."""
        return self._connected_to or _current_name()

    def close(self) -> None:
        self._closed = True
        if self._client:
            self._client.close()

    def containers(self, *labels: str) -> list[dict[str, Any]]:
        """Return every container with these labels, running or not. The list has no pages."""
        with self._api("list containers") as api:
            return list(api.containers(all=True, filters={"label": list(labels)}))

    def create(self, name: str, request: dict[str, Any]) -> str | None:
        """Create a container and return its id, or None if the name is taken."""
        with self._api("create the container") as api:
            try:
                return str(api.create_container_from_config(request, name)["Id"])
            except ImageNotFound:
                raise NoImage(f"the engine has no image {request['Image']}") from None
            except APIError as error:
                if error.status_code == HTTPStatus.CONFLICT:
                    return None
                raise

    def start(self, id: str, archive: bytes) -> None:
        """Unpack an archive at the container's root, and then start the container."""
        with self._api("start the container") as api:
            api.put_archive(id, "/", archive)
            api.start(id)

    def remove(self, id: str) -> None:
        with self._api("remove the container") as api:
            try:
                api.remove_container(id, v=True, force=True)
            except APIError as error:
                # With `force`, a conflict means that someone else is removing it.
                if error.status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                    raise

    def final_state(self, id: str) -> tuple[dict[str, Any], str] | None:
        """Return an ended container's state and last line of output, or None if it is gone."""
        with self._api("inspect the container") as api:
            try:
                state, line = api.inspect_container(id)["State"], b""
            except NotFound:
                return None
            with contextlib.suppress(APIError):
                line = api.logs(id, tail=1)
            return state, line.decode(errors="replace").strip()

    def check_network(self, name: str) -> None:
        with self._api("find the network") as api:
            api.inspect_network(name)

    def check_image(self, image: str) -> None:
        """Raise `ProviderError` unless the engine or the image's registry has the image."""
        with self._api(f"find the image {image}", _IMAGE_FIX) as api:
            try:
                api.inspect_image(image)
            except ImageNotFound:
                api.inspect_distribution(image)

    def pull(self, image: str) -> None:
        with self._api(f"pull the image {image}", _IMAGE_FIX) as api:
            # Once a pull has begun, the status is 200, and a failure comes as an entry.
            for entry in api.pull(image, stream=True, decode=True):
                if message := entry.get("errorDetail", {}).get("message") or entry.get("error"):
                    raise APIError("", explanation=message)
                if self._closed:
                    return

    @contextlib.contextmanager
    def _api(self, what: str, fix: str = "") -> Iterator[Any]:
        """Yield the library's low-level client, and turn its errors into `ProviderError`.

        `what` completes "Docker cannot ...". The client is `Any`, as its type stubs are incomplete.
        """
        try:
            with self._connecting:
                if self._client is None:
                    name = _current_name()
                    self._client = _connect()
                    self._connected_to = name
            yield self._client.api
        except APIError as error:
            message = str(error.explanation).rstrip(". ")
            fixes = (each for phrase, each in _FIXES.items() if phrase in message.lower())
            fix = fix or next(fixes, _LOG_FIX)
            raise ProviderError(f"Docker cannot {what}: {message}. {fix}") from None
        except (OSError, HTTPError) as error:
            # urllib3's own error comes through from a stream that is cut.
            raise _unreachable(self.name, error) from None
        except DockerException as error:
            raise ProviderError(f"Docker cannot {what}: {error}. {fix or _LOG_FIX}") from None


def _connect() -> docker.DockerClient:
    """Connect to the engine. This blocks, as the library asks the engine for its version."""
    try:
        return docker.from_env(timeout=_TIMEOUT_S)
    except (DockerException, ValueError) as error:
        if isinstance(error.__cause__, OSError):
            raise _unreachable(_current_name(), error) from None
        raise ProviderError(
            f"cannot use {_current_name()}: {str(error).rstrip('. ')}. "
            "Check DOCKER_HOST, DOCKER_TLS_VERIFY and DOCKER_CERT_PATH"
        ) from None


def _unreachable(name: str, error: BaseException) -> ProviderError:
    """Return the error for an unreachable engine, with the socket's own error unwrapped."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    fix = "Start Docker, or set DOCKER_HOST to an engine that runs"
    if isinstance(error, PermissionError):
        fix = "Run Roost as a user who may open its socket, such as one in the docker group"
    message = getattr(error, "strerror", None) or error
    return ProviderError(f"cannot reach {name}: {message}. {fix}")


def _current_name() -> str:
    """Describe, by its address, the engine that a new connection would reach."""
    host = os.environ.get("DOCKER_HOST")
    if not host:
        # A context that cannot be read is reported when the connection fails.
        with contextlib.suppress(Exception):
            context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
            host = context.Host if context and context.Name != _DEFAULT_CONTEXT else None
    return f"the Docker engine at {host}" if host else "the default Docker engine"
