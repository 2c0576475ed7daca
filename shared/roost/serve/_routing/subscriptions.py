"""Follows what the controller publishes, by long polls. Routers and the proxy subscribe here."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import roost
from roost.actor import ActorHandle
from roost.exceptions import RayError
from roost.serve._common import discovery
from roost.serve._common.messages import DeploymentId

_RETRY_AFTER_S = 0.25


async def subscribe(key: str | DeploymentId) -> AsyncIterator[Any]:
    """Yield the value under `key`, and then each new one, until this process's job ends.

    None means that there is no such key, no controller, or no job any more. Nothing is yielded
    while the controller restarts, so the last value stays in use.
    """
    job, snapshot_id = current_job(), ""
    controller: ActorHandle[Any] | None = None
    while job and current_job() == job:
        try:
            controller = controller or await discovery.find_controller()
            if controller:
                if update := await controller.watch.remote(key, snapshot_id):
                    snapshot_id, value = update
                    yield value
                continue
            snapshot_id = ""
            yield None
        except RayError:
            controller = None
        await asyncio.sleep(_RETRY_AFTER_S)
    yield None


def current_job() -> str | None:
    """Return this process's job id, or None after `roost.shutdown()`. It starts no cluster."""
    return roost.get_runtime_context().get_job_id() if roost.is_initialized() else None
