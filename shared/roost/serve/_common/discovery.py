"""Finds Serve's actors by name, from any process in the cluster."""

import asyncio
from typing import Any

import roost
from roost.actor import ActorHandle
from roost.util import list_named_actors

NAMESPACE = "serve"
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"


def find_actor(name: str, namespace: str = NAMESPACE) -> ActorHandle[Any] | None:
    """Return the named actor, or None if there is none."""
    try:
        return roost.get_actor(name, namespace)
    except ValueError:
        return None


def namespaces_by_name() -> dict[str, str]:
    """Return the namespace of every named actor.

    Releases and replicas are in the namespace of the driver that deployed them.
    """
    return {entry["name"]: entry["namespace"] for entry in list_named_actors(all_namespaces=True)}


async def find_controller() -> ActorHandle[Any] | None:
    return await asyncio.to_thread(find_actor, CONTROLLER_NAME)
