"""Internal. How other processes find the controller, and follow what it publishes."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import roost
from roost.actor import ActorHandle
from roost.exceptions import RayError
from roost.serve._records import DeploymentId
from roost.util import list_named_actors

NAMESPACE = "serve"
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
_RETRY_AFTER_S = 0.25


def find(name: str, namespace: str = NAMESPACE) -> ActorHandle[Any] | None:
    try:
        return roost.get_actor(name, namespace)
    except ValueError:
        return None


def namespaces_by_name() -> dict[str, str]:
    """Of all named actors. Releases and replicas are in that of the driver that deployed them."""
    return {entry["name"]: entry["namespace"] for entry in list_named_actors(all_namespaces=True)}


async def find_controller() -> ActorHandle[Any] | None:
    return await asyncio.to_thread(find, CONTROLLER_NAME)


def current_job() -> str | None:
    """Unlike the runtime context, it starts no cluster after `roost.shutdown()`."""
    return roost.get_runtime_context().get_job_id() if roost.is_initialized() else None


async def follow(key: str | DeploymentId) -> AsyncIterator[Any]:
    """The value under `key`, and then each new one. None means that there is no such thing.

    It is silent while the controller restarts, so that the last value stays in use.
    """
    job, stamp = current_job(), ""
    controller: ActorHandle[Any] | None = None
    while job and current_job() == job:
        try:
            controller = controller or await find_controller()
            if controller:
                if news := await controller.watch.remote(key, stamp):
                    stamp, value = news
                    yield value
                continue
            stamp = ""
            yield None
        except RayError:
            controller = None
        await asyncio.sleep(_RETRY_AFTER_S)
    yield None
